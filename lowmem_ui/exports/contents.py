"""Tells which files in an export's folder we wrote, whether they have changed since, and which may be shared."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from lowmem_ui import folders, system
from lowmem_ui.errors import InputError
from lowmem_ui.runs.checkpoints import ADAPTER_CONFIG

RECORD = "export.json"
_WHOLE_BYTES, _NUM_SAMPLES, _SAMPLE_BYTES = 2**24, 256, 2**16
_SLACK_SECONDS = 2
_PATH_KEY = re.compile(r"(^name|_path|_file|_dir)$")
_OPTIONAL = ("README.md", "Modelfile")  # The model loads without them.
# Their keys are tokens, so are not scrubbed of paths.
_VOCABULARIES = ("tokenizer.json", "vocab.json", "added_tokens.json")


def is_export(folder: Path) -> bool:
    """Whether a folder is an export. The content of export.json is checked, since a user's file may have that name."""
    try:
        return {"to", "size_bytes", "device", "notes", "check"} <= set(read_record(folder).keys())
    except (OSError, ValueError, AttributeError):
        return False


def read_record(folder: Path) -> Any:
    return json.loads((folder / RECORD).read_bytes())


def describe(folder: Path) -> dict[str, Any]:
    """Return the part of export.json that lists the written files and their signatures."""
    signatures = {name: _signature(folder / name) for name in _names_in(folder)}
    return {"files": sorted({name.partition("/")[0] for name in signatures}), "signatures": signatures}


def first_user_change(folder: Path) -> str | None:
    """Describe the first file that the user has added or changed in an export, which replacing it would destroy."""
    own = _own_names(folder)
    inner_folders = {name.partition("/")[0] for name in own}
    added = [path.name for path in folder.iterdir() if path.name not in inner_folders and not _is_litter(path)]
    if added := sorted(added) or [name for name in _names_in(folder) if name not in own]:
        return f"your {added[0]}"
    return next((f"your changes to {name}" for name in _changed_names(folder)), None)


def delete(folder: Path) -> int:
    """Delete the files that we wrote and that are unchanged, and return the bytes freed."""
    names = _own_names(folder) - {RECORD, *_changed_names(folder)}
    paths = [folder / name for name in (*names, RECORD)]  # The record goes last, so that this can be done again.
    freed = sum(path.stat().st_size for path in paths)
    for path in paths:
        system.remove_file(path)
    if not folder.is_symlink() and all(each.is_dir() or folders.is_litter(each) for each in folder.rglob("*")):
        system.remove_folder(folder)
    return freed


def _changed_names(folder: Path) -> Iterator[str]:
    signatures, written_at = read_record(folder).get("signatures"), (folder / RECORD).stat().st_mtime
    for name in sorted(_own_names(folder) - {RECORD}):
        # A record of format 1 has no signatures, but was written after all its files.
        is_newer = (folder / name).stat().st_mtime > written_at + _SLACK_SECONDS
        if is_newer if signatures is None else _signature(folder / name) != signatures[name]:
            yield name


def shareable(folder: Path) -> dict[str, Path | bytes]:
    """Return the files that we wrote, by name. A JSON file with local paths is returned as bytes with them removed."""
    record = read_record(folder)
    written = record.get("signatures", record.get("files", []))
    if missing := [name for name in written if name not in _OPTIONAL and not (folder / name).exists()]:
        raise InputError(
            f"{missing[0]} is gone from {folder}, so the model cannot be shared whole. "
            "Put it back under that name, or export again."
        )
    files: dict[str, Path | bytes] = {name: folder / name for name in sorted(_own_names(folder))}
    for name in [name for name in files if name.endswith(".json") and name not in _VOCABULARIES]:
        try:
            content = json.loads((folder / name).read_bytes())
        except ValueError:
            continue
        if (public := _without_paths(content, under_any_key=name == ADAPTER_CONFIG)) != content:
            files[name] = json.dumps(public, indent=2).encode()
    return files


def _own_names(folder: Path) -> set[str]:
    record = read_record(folder)
    if "signatures" in record:
        return {name for name in _names_in(folder) if name in record["signatures"] or name == RECORD}
    listed = {RECORD, *record.get("files", [])}
    return {name for name in _names_in(folder) if name.partition("/")[0] in listed and "/." not in name}


def _names_in(folder: Path) -> list[str]:
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in files if not _is_litter(path) and not _is_litter(path.parent))


def _is_litter(path: Path) -> bool:
    return folders.is_litter(path) or path.name == ".ipynb_checkpoints"  # Jupyter's copies of files that it has shown.


def _signature(path: Path) -> str:
    """Hash a file quickly: all of a small one, or the start of a large one and samples throughout it.

    Any new save of a weights file changes those parts.
    """
    size = path.stat().st_size
    with path.open("rb") as file:
        digest = hashlib.sha256(str(size).encode() + file.read(_WHOLE_BYTES))
        for offset in range(_WHOLE_BYTES, size, max(size // _NUM_SAMPLES, _SAMPLE_BYTES)):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]


def _without_paths(value: Any, key: str = "", *, under_any_key: bool) -> Any:
    """Replace absolute paths in JSON data with their last component.

    Outside an adapter's config only path-like keys are treated so, since text such as "/think" may be a token.
    """
    if isinstance(value, dict):
        return {name: _without_paths(each, name, under_any_key=under_any_key) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_paths(each, key, under_any_key=under_any_key) for each in value]
    may_be_path = isinstance(value, str) and (under_any_key or _PATH_KEY.search(key))
    return PureWindowsPath(value).name if may_be_path and PureWindowsPath(value).anchor else value  # Handles POSIX too.
