"""Choices that outlast a run of the program, such as where downloads go. Losing them loses no work."""

import json
import threading
from typing import Any

from lowmem_ui import folders, system

_lock = threading.Lock()


def read(name: str) -> Any:
    return _all().get(name)


def write(name: str, value: Any) -> None:
    with _lock:
        if (known := _all()).get(name) != value:
            folders.home().mkdir(parents=True, exist_ok=True)
            system.write_file(folders.home() / "remembered.json", json.dumps({**known, name: value}).encode())


def _all() -> dict[str, Any]:
    try:
        return dict(json.loads((folders.home() / "remembered.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
