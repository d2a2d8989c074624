"""Holds files open as a virus scanner on Windows does: others may read and write them, but not rename or delete."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

import pytest

needs_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows; see python -m scripts.windows")

_SHARE_READ_AND_WRITE = 0x1 | 0x2  # Without FILE_SHARE_DELETE, which is 0x4.
_MAY_BE_A_FOLDER = 0x02000000  # FILE_FLAG_BACKUP_SEMANTICS
_LOOK_SECONDS, _HOLD_SECONDS = 0.05, 0.3


def hold(path):
    """Open a file until the result is closed.

    Windows also refuses to rename a folder with an open file in it. Wine does not, so the folder is held as well.
    """
    import _winapi

    with contextlib.ExitStack() as handles:
        for each in (path, path.parent):
            access = (_winapi.GENERIC_READ, _SHARE_READ_AND_WRITE, _winapi.NULL, _winapi.OPEN_EXISTING)
            handle = _create_file(each, *access, _MAY_BE_A_FOLDER)
            handles.callback(_winapi.CloseHandle, handle)
        return handles.pop_all()


def _create_file(path, *arguments):
    """Through ctypes, since _winapi.CreateFile does not take every name in every version of Python."""
    import ctypes
    from ctypes import wintypes

    create = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    create.argtypes = [wintypes.LPCWSTR, *[wintypes.DWORD] * 2, wintypes.LPVOID, *[wintypes.DWORD] * 2, wintypes.HANDLE]
    create.restype = ctypes.c_ssize_t
    if (handle := create(str(path), *arguments, None)) == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    return handle


def refuses_rename(path):
    """Whether a plain rename fails. One that succeeds is undone."""
    aside = path.with_name(f"{path.name}.aside")
    try:
        path.rename(aside)
    except PermissionError:
        return True
    aside.rename(path)
    return False


@contextlib.contextmanager
def held_for_a_moment(path):
    """Whatever is done inside meets a held file, which is let go half a second later."""
    with hold(path) as handles:
        assert refuses_rename(path) and refuses_rename(path.parent)
        (timer := threading.Timer(0.5, handles.close)).start()
        try:
            yield
        finally:
            timer.join()


class Scanner:
    """Holds each file below a folder from when it sees it written until a moment after the last write."""

    def __init__(self, folder):
        self._folder = folder
        self.scanned = {}  # When each file that it has held was written.
        self._holds = {}
        self._bait = folder / "bait"
        self._must_end = threading.Event()
        self._thread = threading.Thread(target=self._scan, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._must_end.set()
        self._thread.join()

    def bites(self):
        """Whether a program that writes a file and then renames it, with no second try, comes to fail."""
        for _ in range(100):
            self._bait.write_bytes(b"new")
            time.sleep(2 * _LOOK_SECONDS)
            if refuses_rename(self._bait):
                return True
        return False

    def _scan(self):
        while not self._must_end.wait(_LOOK_SECONDS):
            for folder, _, names in os.walk(self._folder):
                for name in names:
                    with contextlib.suppress(OSError):  # It has gone again.
                        self._look_at(Path(folder, name))
            self._let_go(time.monotonic() - _HOLD_SECONDS)
        self._let_go(time.monotonic())

    def _look_at(self, path):
        written = path.stat().st_mtime_ns
        if self.scanned.get(path) != written:
            handles = self._holds[path][0] if path in self._holds else hold(path)
            self._holds[path], self.scanned[path] = (handles, time.monotonic()), written

    def _let_go(self, seen_by):
        for path, (handles, seen_at) in list(self._holds.items()):
            if seen_at <= seen_by:
                handles.close()
                del self._holds[path]
