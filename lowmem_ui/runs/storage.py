"""What takes up disk space, and giving it back."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from lowmem_ui import folders, system
from lowmem_ui.data.tokens import TRAINING
from lowmem_ui.errors import InputError
from lowmem_ui.plan import downloads
from lowmem_ui.runs import backup
from lowmem_ui.runs.folder import RunFolder, all_runs


class Cache(TypedDict):
    name: str
    folder: str
    size_bytes: int


def size_of(folder: Path) -> int:
    """A file counts once, however many links lead to it."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # A live run may prune it meanwhile.
                path = Path(parent, name).resolve()
                sizes[path] = path.stat().st_size
    return sum(sizes.values())


def delete_run(run: RunFolder) -> int:
    if not (run.data / TRAINING).exists():  # Other programs write a run.json too, and theirs is refused here.
        _ = run.record
    if run.is_live():
        raise InputError(f"{run.path.name} is still running. Stop it first.")
    if backup.is_copying(run):
        raise InputError(f"{run.path.name} is still being copied to its backup. Try again in a moment.")
    freed = size_of(run.path)
    system.remove_folder(run.path)
    return freed


def caches() -> list[Cache]:
    """No run needs any of these to be kept."""
    named = {f"Quantised copy: {path.name}": path for path in (folders.cache() / "quantised").glob("*")}
    named |= {f"Download: {name}": folder for name, folder in downloads.models().items()}
    named |= {f"Unfinished export: {path.stem[1:]}": path for path in folders.exports().glob(".*.partial")}
    named["Files dropped on the page"] = _uploads()
    found: list[Cache] = [
        {"name": name, "folder": str(path), "size_bytes": size_of(path)} for name, path in named.items()
    ]
    return sorted((cache for cache in found if cache["size_bytes"]), key=lambda cache: -cache["size_bytes"])


def clear_cache(folder: str) -> int:
    cache = next((cache for cache in caches() if cache["folder"] == folder), None)
    if cache is None:
        raise InputError("That is not one of the caches. Choose one from the list.")
    if system.is_locked(Path(folder) / "owner.lock") or any(run.is_live() for run in all_runs()):
        raise InputError("A run or an export may be using it. Wait until that has ended, or stop it.")
    (downloads.delete if Path(folder) in downloads.models().values() else system.remove_folder)(Path(folder))
    return cache["size_bytes"]


def keep_uploads(paths: Iterable[Path]) -> list[Path]:
    """A web page's uploads are temporary. The same file twice takes the space once."""
    kept = []
    for path in paths:
        with path.open("rb") as file:
            folder = _uploads() / hashlib.file_digest(file, "sha256").hexdigest()[:12]
        folder.mkdir(parents=True, exist_ok=True)
        kept.append(Path(shutil.copyfile(path, folder / path.name)))
    return kept


def _uploads() -> Path:
    return folders.cache() / "uploads"
