"""Tracks a run's folder across renames, without mistaking it for another run that takes its old name."""

import contextlib
import os
import re
import sys
import threading
from pathlib import Path

import filelock

from lowmem_ui import system
from lowmem_ui.errors import InputError
from lowmem_ui.runs.folder import RunFolder

_TRASH = re.compile(r"/(\.Trash[^/]*|Trash/files)/")  # File managers on macOS and Linux delete by moving to these.


class FollowedRun(RunFolder):
    """A run's folder that is tracked as it moves. `path` is looked up at each use, so callers must not cache paths.

    While the run is out of reach, `path` is a nonexistent path. Windows does not let a live run's folder be
    renamed or deleted, so there the path never changes.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._descriptor = _open(path)
        self._guard = threading.RLock()
        self._lock: tuple[str, filelock.BaseFileLock] | None = None
        self._is_lost, self._created = False, _created(path)

    @property
    def path(self) -> Path:
        with self._guard:
            return self._path if self._find() else self._path.with_name(f"{self._path.name} (out of reach)")

    @property
    def is_away(self) -> bool:
        with self._guard:
            return not self._find()

    @property
    def is_lost(self) -> bool:
        with self._guard:
            if not self._find():
                return self._is_lost
            # A deletion that raced with one of our writes leaves the folder behind, without run.json or our lock.
            with contextlib.suppress(OSError):
                return not {"run.json", *(self._lock[:1] if self._lock else ())} & {
                    each.name for each in self._path.iterdir()
                }
            return False

    def hold(self, lock_file: Path) -> bool:
        """Hold one of the run's locks until `close`, and retake it after a remount. Return False if it is taken."""
        lock = system.take_lock(lock_file)
        self._lock = (lock_file.name, lock) if lock else None
        return lock is not None

    def require_present(self) -> None:
        if self.is_away:
            raise InputError(f"{self._path} has been deleted, or its drive is away.")

    def close(self) -> None:
        if self._lock:
            self._lock[1].release()
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._lock = self._descriptor = None

    def _find(self) -> bool:
        if self._descriptor is None or self._is_at(self._path):
            return True
        with contextlib.suppress(OSError):  # On a drive that was pulled out, the old descriptor is of no use.
            self._is_lost |= os.fstat(self._descriptor).st_nlink == 0
            moved = _path_of(self._descriptor)
            self._is_lost |= bool(_TRASH.search(str(moved)))
            if not self._is_lost and self._is_at(moved):
                self._path = moved
                RunFolder(moved).remember()
                return True
        return not self._is_lost and self._has_returned()

    def _is_at(self, path: Path) -> bool:
        try:
            return self._descriptor is not None and os.path.samestat(path.stat(), os.fstat(self._descriptor))
        except OSError:
            return False

    def _has_returned(self) -> bool:
        """Whether the same run is back at its path after a remount. If so, reopen it and retake the lost lock."""
        if self._created is None or _created(self._path) != self._created:
            return False
        with contextlib.suppress(OSError):
            descriptor = _open(self._path)
            if self._lock and not self.hold(self._path / self._lock[0]):
                self._is_lost = True  # Another process has resumed the run meanwhile, and now owns it.
            else:
                descriptor, self._descriptor = self._descriptor, descriptor
            if descriptor is not None:
                os.close(descriptor)
        return self._is_at(self._path)


def _created(path: Path) -> float | None:
    with contextlib.suppress(InputError, OSError):
        return RunFolder(path).header.created
    return None


def _open(folder: Path) -> int | None:
    return None if system.IS_WINDOWS else os.open(folder, os.O_RDONLY)


def _path_of(descriptor: int) -> Path:
    if sys.platform == "darwin":
        import fcntl

        return Path(os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")))
    else:  # noqa: RET505 (mypy follows platforms only through else)
        return Path(f"/proc/self/fd/{descriptor}").readlink()
