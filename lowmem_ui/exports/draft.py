"""The hidden folder in which an export is written. It outlives an interruption, and gets its name only when whole."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from lowmem_ui import system
from lowmem_ui.errors import InputError

RECORD = "export.json"


def is_export(folder: Path) -> bool:
    """By its record's content, since a user's own folder may well hold a file of that name."""
    try:
        return {"to", "size_bytes", "device", "notes", "check"} <= set(
            json.loads((folder / RECORD).read_bytes()).keys()
        )
    except (OSError, ValueError, AttributeError):
        return False


def visible_names(folder: Path) -> list[str]:
    """Without what a file manager leaves."""
    return sorted({path.name for path in folder.glob("[!.]*")} - {"desktop.ini", "Thumbs.db"})


def writer_lock(files: Path) -> filelock.BaseFileLock:
    """A job whose caller was killed lives on for a moment, and the next one waits for it."""
    return filelock.FileLock(files.with_name("writer.lock"))


@dataclass(frozen=True)
class Draft:
    target: Path
    overwrite: bool = False
    out_of_sight: bool = False  # Lie one folder higher, where a program that lists the target's folder does not look.

    @property
    def folder(self) -> Path:
        parent = self.target.parent.resolve()
        return (
            parent.parent if self.out_of_sight and not parent.is_mount() else parent
        ) / f".{self.target.name}.partial"

    def written_bytes(self) -> int:
        return sum(path.stat().st_size for path in (self.folder / "files").rglob("*"))

    def require_free(self) -> None:
        target = self.target
        if (
            target.exists()
            and not (self.overwrite and is_export(target))
            and (target.is_file() or any(target.iterdir()))
        ):
            remedy = ", or replace that export with --overwrite" if is_export(target) else ""
            raise InputError(f"{target} already exists, and nothing was overwritten. Choose a new folder{remedy}.")
        if is_export(target):
            written = {RECORD, *json.loads((target / RECORD).read_bytes()).get("files", [])}
            if added := [name for name in visible_names(target) if name not in written]:
                raise InputError(f"{target} also holds your {added[0]}. Move that out, or choose a new folder.")

    @contextlib.contextmanager
    def filling(self, fingerprint: str) -> Iterator[Path]:
        """The folder to fill, with what an earlier try with the same `fingerprint` wrote. It becomes the target."""
        files, stamp = self.folder / "files", self.folder / "fingerprint"
        try:
            self.target.parent.mkdir(parents=True, exist_ok=True)
            self.folder.mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(f"{self.target} cannot be written ({error.strerror}). Choose another folder.") from None
        if (lock := system.take_lock(self.folder / "owner.lock")) is None:
            raise InputError(f"Another export is writing {self.target}. Wait for it, or choose another folder.")
        try:
            with writer_lock(files):
                if not stamp.exists() or stamp.read_text("ascii") != fingerprint:
                    system.remove_folder(files)
                    system.write_file(stamp, fingerprint.encode())
                files.mkdir(exist_ok=True)
                for leftover in files.glob("..*"):  # A note of progress that was itself being written.
                    system.remove_file(leftover)
            yield files
            self._publish(files)
        finally:
            lock.release()
            if not self.written_bytes():
                self.discard()

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            system.remove_folder(self.folder)

    def _publish(self, files: Path) -> None:
        self.require_free()
        if is_export(self.target):
            system.remove_folder(self.folder / "replaced")
            system.rename(self.target, self.folder / "replaced")
        system.publish(files, self.target)
