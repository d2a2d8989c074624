"""Finds which drive a path is on, and whether the path is meant for a drive that is not mounted.

Outside Windows a drive is mounted on a folder. While it is unmounted, anything written there lands on the system disk.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from lowmem_ui.errors import InputError

# Where Linux, WSL, macOS and Colab usually mount drives.
_USUAL_PLACES = (
    "/mnt/*",
    "/media/*",
    "/media/*/*",
    "/run/media/*/*",
    "/Volumes/*",
    "/content/drive",
    "/content/gdrive",
)
_MOUNT_TABLE = Path("/etc/fstab")


def nearest_existing(path: Path) -> Path:
    real = Path(os.path.realpath(path))
    return next((folder for folder in (real, *real.parents) if os.path.exists(folder)), real)  # noqa: PTH110 (never raises)


def mount_point(path: Path) -> Path:
    folder = nearest_existing(path)
    return next((each for each in (folder, *folder.parents) if os.path.ismount(each)), Path(folder.anchor))


def are_on_one_drive(path: Path, other: Path) -> bool:
    return nearest_existing(path).stat().st_dev == nearest_existing(other).stat().st_dev


def absent_drive(path: Path) -> Path | None:
    """Return the mount point that `path` leads into, if no drive is mounted there and it is missing or empty."""
    return next((place for place in _unmounted_places(path) if not any(place.glob("*"))), None)


def warning_for_new(path: Path) -> str | None:
    """Return a warning if a new folder at `path` may land on the wrong drive. Call this before making the folder.

    An unused mount point need not be empty: it may hold files that landed there by the same mistake.
    """
    disk = f"the disk at {mount_point(path)}"
    if place := absent_drive(path) or next(_unmounted_places(path), None):
        return f"Warning: no drive is mounted at {place}, so {path} is on {disk}. Move it before you mount one there."
    if not (parent := Path(os.path.realpath(path)).parent).exists():
        return f"{parent} did not exist, and was made on {disk}. If you meant another drive, that one is not mounted."
    return None


def place_for_new(path: Path) -> Path:
    """Return the real path for a new folder at `path`. A symbolic link is followed, so that it is never replaced."""
    real = Path(os.path.realpath(path))
    if real.is_symlink():
        raise InputError(f"{path} is a link that leads back to itself. Choose another folder.")
    if os.path.ismount(real):
        raise InputError(f"{path} is the top of a drive. Give a new folder on it, such as {path / 'my-model'}.")
    return real


def _unmounted_places(path: Path) -> Iterator[Path]:
    real, mounted, listed = Path(os.path.realpath(path)), mount_point(path), _listed_places()
    is_on_a_drive = any(map(mounted.match, (*_USUAL_PLACES, "/mnt", "/media")))
    for place in reversed((real, *real.parents)):
        is_for_a_drive = place in listed or (not is_on_a_drive and any(map(place.match, _USUAL_PLACES)))
        if is_for_a_drive and not mounted.is_relative_to(place):
            yield place


def _listed_places() -> set[Path]:
    with contextlib.suppress(OSError):
        rows = (line.split() for line in _MOUNT_TABLE.read_text(encoding="utf-8", errors="replace").splitlines())
        return {Path(row[1].replace("\\040", " ")) for row in rows if len(row) > 1 and not row[0].startswith("#")}
    return set()
