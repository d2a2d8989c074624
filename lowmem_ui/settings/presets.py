"""Presets: TOML files of settings. Built-in and saved presets are found by name, and any other by its path."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lowmem_ui import folders, system
from lowmem_ui.errors import InputError, NeedsConsent, concerning
from lowmem_ui.settings.schema import Budget, Recipe, parse_both

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the checkout's presets/ inside the package.
_OURS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "presets"


def paths() -> dict[str, Path]:
    return {path.stem: path for folder in (_OURS, folders.presets()) for path in sorted(folder.glob("*.toml"))}


@concerning("preset")
def load(preset: str) -> dict[str, Any]:
    path = paths().get(preset) or folders.typed_path(preset)
    if not path.is_file():
        raise InputError(f"There is no preset {preset!r}. Choose from {', '.join(paths())}, or give a TOML file.")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"The preset {path} is not valid TOML: {error}. Write lines such as `rank = 16`.") from None
    return {name.replace("-", "_"): value for name, value in values.items()}


def description(path: Path) -> str:
    """Return a preset's description, which is the comment on its first line."""
    first = path.read_text(encoding="utf-8-sig", errors="replace").partition("\n")[0]
    return first.removeprefix("#").strip() if first.startswith("#") else ""


def save(name: str, values: Mapping[str, Any], *, overwrite: bool) -> Path:
    path = folders.presets() / f"{folders.checked_name(name)}.toml"
    if (_OURS / path.name).exists():
        raise InputError(f"{name} is one of the presets that come with the program. Choose another name.")
    recipe, budget = parse_both(values)
    if path.exists() and not overwrite:
        raise NeedsConsent(f"You have a preset called {path.stem} already.", "Choose another name.", "overwrite")
    parsed, fields = recipe.model_dump() | budget.model_dump(), Recipe.model_fields | Budget.model_fields
    lines = ["# Your own settings."]
    for key in (key for key in values if parsed[key] is not None):
        lines += [f"\n# {fields[key].description}", f"{key} = {json.dumps(parsed[key], ensure_ascii=False)}"]
    path.parent.mkdir(parents=True, exist_ok=True)
    system.write_file(path, "\n".join([*lines, ""]).encode())
    return path
