"""What takes up disk space, and giving it back."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from lowmem_ui import folders, system
from lowmem_ui.data.tokens.rows import TRAINING
from lowmem_ui.errors import InputError
from lowmem_ui.models import downloads
from lowmem_ui.runs import backup, checkpoints
from lowmem_ui.runs.checkpoints import ADAPTER_NAMES, EVENTS
from lowmem_ui.runs.folder import BACKUP, OWNER, RunFolder, all_runs

# run.json goes last, so that a deletion that is cut off can be done again.
_OWN_FILES = (
    *(f"data/{name}" for name in ADAPTER_NAMES), "data/*.tokens", "data/*.lengths", "data/examples.jsonl",
    "data/held-out-examples.jsonl", "data/sample-prompts.json", "data/sample-vocabulary.json", "milestones/step-*.kept",
    "stop", "stop-unsaved", "pause", "keep", "reserve.bin", "worker.log", "budget.json", BACKUP, OWNER, EVENTS,
    "run.json",
)  # fmt: skip
_LOCK_FILES = tuple(f"{name}.{kind}" for name in ("supervisor", "worker", "backup") for kind in ("lock", "turnstile"))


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
    """Whatever the user has put into the run's folder stays there."""
    if not (run.data / TRAINING).exists():  # Other programs write a run.json too, and theirs is refused here.
        _ = run.record
    if backup.is_copying(run) and not run.is_live():
        raise InputError(f"{run.path.name} is still being copied to its backup. Try again in a moment.")
    size = size_of(run.path)
    with run.kept_from_starting():
        for saved in [*checkpoints.listed(run.checkpoints), *checkpoints.listed(run.milestones), run.adapter]:
            checkpoints.remove(saved)
        for draft in [*run.path.glob(".*.partial"), *run.path.glob("*/.*.partial")]:
            (system.remove_folder if draft.is_dir() else system.remove_file)(draft)
        _remove_all(run.path, _OWN_FILES)
    _remove_all(run.path, _LOCK_FILES)
    for folder in (run.data, run.checkpoints, run.milestones, run.path.resolve()):
        if folder.is_dir() and not folder.is_symlink() and all(map(folders.is_litter, folder.iterdir())):
            system.remove_folder(folder)
    if run.path.is_symlink() and not run.path.exists():
        run.path.unlink()
    return size - size_of(run.path)


def _remove_all(folder: Path, patterns: Iterable[str]) -> None:
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        system.remove_file(path)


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
