"""The hidden folder in which an export is written. It outlives an interruption, and gets its name only when whole."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from lowmem_ui import system
from lowmem_ui.errors import InputError

RECORD = "export.json"


def draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def written_bytes(target: Path) -> int:
    return sum(path.stat().st_size for path in (draft_of(target) / "files").rglob("*"))


def is_export(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def require_free(target: Path, *, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())) or (overwrite and is_export(target)):
        return
    remedy = ", or replace that export with --overwrite" if is_export(target) else ""
    raise InputError(f"{target} already exists, and nothing was overwritten. Choose a new folder{remedy}.")


def writer_lock(files: Path) -> filelock.BaseFileLock:
    """A job whose caller was killed lives on for a moment, and the next one waits for it."""
    return filelock.FileLock(files.with_name("writer.lock"))


@contextlib.contextmanager
def drafted(target: Path, fingerprint: str, *, overwrite: bool) -> Iterator[Path]:
    """The folder to fill, holding what an earlier try with the same `fingerprint` wrote. It then becomes `target`."""
    draft = draft_of(target)
    files, stamp = draft / "files", draft / "fingerprint"
    try:
        draft.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Nothing can be written in {target.parent} ({error.strerror}). Choose another.") from None
    if (lock := system.take_lock(draft / "owner.lock")) is None:
        raise InputError(f"Another export is writing {target}. Wait for it, or choose another folder.")
    try:
        with writer_lock(files):
            if not stamp.exists() or stamp.read_text("ascii") != fingerprint:
                system.remove_folder(files)
                system.write_file(stamp, fingerprint.encode())
            files.mkdir(exist_ok=True)
            for leftover in files.glob("..*"):  # A note of progress that was itself being written.
                leftover.unlink()
        yield files
        require_free(target, overwrite=overwrite)
        if is_export(target):
            system.remove_folder(draft / "replaced")
            system.rename(target, draft / "replaced")
        system.publish(files, target)
    finally:
        lock.release()
        if not written_bytes(target):
            discard(target)


def discard(target: Path) -> None:
    with contextlib.suppress(OSError):
        system.remove_folder(draft_of(target))
