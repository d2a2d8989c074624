"""Windows' commit limit: all programs together may reserve no more than the RAM and the page files can hold.

An allocation beyond it fails, however much RAM is free. Linux and macOS have no such limit by default.
"""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Callable, Sequence

_SETTINGS_KEY = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"
_DISK_KEPT_BYTES = 1e9


class _MemoryStatus(ctypes.Structure):
    """Windows' MEMORYSTATUSEX. What it calls the page file is the whole commit limit."""

    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("ram_total", ctypes.c_uint64),
        ("ram_free", ctypes.c_uint64),
        ("commit_total", ctypes.c_uint64),
        ("commit_free", ctypes.c_uint64),
        ("unused", ctypes.c_uint64 * 3),
    )


def free_commit_bytes() -> int | None:
    """Return how much more memory can be reserved, allowing for page file growth, or None if there is no limit."""
    if sys.platform == "win32":
        import winreg

        status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status)):
            return None
        entries = ["?:\\pagefile.sys"]  # Windows' default.
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _SETTINGS_KEY) as key:
            entries = winreg.QueryValueEx(key, "PagingFiles")[0] or []
        return int(status.commit_free + growth_bytes(entries, status.ram_total, status.commit_total - status.ram_total))
    else:  # noqa: RET505 (mypy follows platforms only through else)
        return None


def growth_bytes(
    entries: Sequence[str],
    ram_bytes: int,
    page_file_bytes: int,
    disk_usage: Callable[[str], tuple[int, int, int]] = shutil.disk_usage,
) -> int:
    """Return how much the page files can still grow.

    Each entry is a page file's path, then its least and greatest size in MiB. Without sizes, Windows manages the file,
    and grows it to three times the RAM or 4 GiB, whichever is more, within an eighth of its drive.
    """
    greatest = free = 0
    for path, *sizes in filter(None, map(str.split, entries)):
        drive = os.environ.get("SYSTEMDRIVE", "C:") if path.startswith("?") else path[:2]
        with contextlib.suppress(OSError, ValueError):  # The drive is disconnected, or the entry has another form.
            drive_bytes, _, free_bytes = disk_usage(f"{drive}\\")
            stated = int(sizes[-1]) * 2**20 if sizes else 0
            greatest += stated or min(max(3 * ram_bytes, 2**32), drive_bytes // 8)
            free += max(round(free_bytes - _DISK_KEPT_BYTES), 0)
    return min(max(greatest - page_file_bytes, 0), free)
