"""SHA-256 checksums. A large file is read once, and again only when the file system shows that it has changed."""

import contextlib
import hashlib
import json
import logging
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lowmem_ui import folders, system
from lowmem_ui.words import in_words

Stamp = tuple[int, int, int, int]
_SMALL_BYTES, _SLOW_BYTES = 2**18, 2e9
_NUM_THREADS = 4
# A file that is changed twice within one tick of its file system's clock keeps its stamp. FAT's tick is 2 seconds.
_FINE_TICK_NS, _COARSE_TICK_NS = 5 * 10**7, 2 * 10**9


def stamp_of(path: Path) -> Stamp:
    """Return a file's size, mtime, ctime and inode, which together change whenever it is written or replaced.

    Outside Windows, no program can set the ctime back.
    """
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def of_files(paths: Iterable[Path]) -> dict[Path, str]:
    """Return each file's checksum, reading only the files that have no valid cached one."""
    known = {path: _recalled(path) for path in paths}
    unread = [path for path, checksum in known.items() if checksum is None]
    if (num_bytes := sum(path.stat().st_size for path in unread)) > _SLOW_BYTES:
        logging.getLogger(__name__).warning("Verifying %s of files, which is needed once...", in_words(num_bytes))
    with ThreadPoolExecutor(_NUM_THREADS) as pool:
        read = dict(zip(unread, pool.map(_read, unread), strict=True))
    return {path: checksum or read[path] for path, checksum in known.items()}


def compute(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remember(path: Path, checksum: str, stamp: Stamp | None = None) -> None:
    """Cache a file's checksum. It stays valid while the file's stamp equals `stamp`, by default its present one."""
    with contextlib.suppress(OSError):  # If it cannot be cached, the file is just hashed again next time.
        _note_of(path).parent.mkdir(parents=True, exist_ok=True)
        system.write_file(_note_of(path), json.dumps([checksum, *(stamp or stamp_of(path))]).encode())


def _read(path: Path) -> str:
    stamp, now_ns = stamp_of(path), time.time_ns()
    checksum = compute(path)
    size, modified_ns, changed_ns, _ = stamp
    tick_ns = _FINE_TICK_NS if modified_ns % 10**7 else _COARSE_TICK_NS
    if size > _SMALL_BYTES and all(abs(now_ns - moment) > tick_ns for moment in (modified_ns, changed_ns)):
        remember(path, checksum, stamp)
    return checksum


def _recalled(path: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        checksum, *stamp = json.loads(_note_of(path).read_bytes())
        if tuple(stamp) == stamp_of(path):
            return str(checksum)
    return None


def _note_of(path: Path) -> Path:
    return folders.cache() / "checksums" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
