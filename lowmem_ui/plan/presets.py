"""Presets: TOML files of settings, either ours by name or a user's by path."""

import tomllib
from pathlib import Path
from typing import Any

from lowmem_ui import folders
from lowmem_ui.errors import InputError

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the checkout's presets/ inside the package.
_FOLDER = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "presets"


def names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def load(preset: str) -> dict[str, Any]:
    path = _FOLDER / f"{preset}.toml" if preset in names() else folders.typed_path(preset)
    if not path.is_file():
        raise InputError(f"There is no preset {preset!r}. Choose from {', '.join(names())}, or give a TOML file.")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"The preset {path} is not valid TOML: {error}. Write lines such as `rank = 16`.") from None
    return {name.replace("-", "_"): value for name, value in values.items()}
