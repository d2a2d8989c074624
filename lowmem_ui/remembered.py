"""Choices that outlast a run of the program, such as where downloads go. Losing them loses no work."""

import contextlib
import hashlib
import json
import os
import threading
from pathlib import Path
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


def add_place(kind: str, place: Path) -> None:
    """Add a folder to a list. Each entry is a file of its own, so that any process may add one at any time."""
    with contextlib.suppress(OSError):
        (folders.home() / kind).mkdir(parents=True, exist_ok=True)
        location = os.fsencode(place)
        system.write_file(folders.home() / kind / hashlib.sha256(location).hexdigest()[:16], location)


def places(kind: str) -> list[Path]:
    """Return the folders on a list. Some may be gone, or on a drive that is away."""
    return [Path(os.fsdecode(entry.read_bytes())) for entry in (folders.home() / kind).glob("[!.]*")]


def _all() -> dict[str, Any]:
    try:
        return dict(json.loads((folders.home() / "remembered.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
