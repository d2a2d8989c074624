"""Writes an export's large files piece by piece, so that an interrupted export goes on from what is on the disk."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from lowmem_ui import system
from lowmem_ui.errors import JobError
from lowmem_ui.plan.exporting import require_room

_SYNC_BYTES = 2**27


@dataclass(frozen=True)
class Piece:
    """A part of a file whose size is known in advance, and whose bytes are computed only as it is written."""

    num_bytes: int
    chunks: Callable[[], Iterable[bytes | memoryview]]

    @classmethod
    def of(cls, content: bytes) -> "Piece":
        return cls(len(content), lambda: [content])


def write_files(folder: Path, files: Mapping[str, Sequence[Piece]], on_progress: Callable[[int, int], None]) -> None:
    for name in files:
        (folder / name).parent.mkdir(exist_ok=True)
    total = sum(piece.num_bytes for pieces in files.values() for piece in pieces)
    done = sum(_bytes_on_disk(folder / name) for name in files)
    require_room([(folder, total - done)])
    on_progress(done, total)

    def on_written(num_bytes: int) -> None:
        nonlocal done
        done += num_bytes
        on_progress(done, total)

    for name, pieces in files.items():
        try:
            if not (folder / name).exists():
                _write(folder / name, pieces, on_written)
        except OSError as error:
            raise JobError(f"{name} could not be written: {error.strerror or error}.") from None
        system.remove_file(_beside(folder / name, "synced"))


def _write(path: Path, pieces: Sequence[Piece], on_written: Callable[[int], None]) -> None:
    partial, kept = _beside(path, "partial"), _bytes_on_disk(path)
    partial.touch()
    # fsync runs in the background while later pieces are computed, so that the final sync is short.
    with partial.open("r+b") as file, ThreadPoolExecutor(1) as background:

        def sync(num_bytes: int) -> None:
            os.fsync(file.fileno())
            system.write_file(_beside(path, "synced"), json.dumps(num_bytes).encode())

        file.truncate(kept)
        file.seek(kept)
        end, synced, syncing = 0, kept, background.submit(lambda: None)
        for piece in pieces:
            end += piece.num_bytes
            if end <= kept:
                continue
            for chunk in piece.chunks():
                on_written(file.write(chunk))
            assert file.tell() == end, "A piece is not of the size that its header states."
            if end - synced >= _SYNC_BYTES and syncing.done():
                syncing.result()
                file.flush()
                synced, syncing = end, background.submit(sync, end)
        syncing.result()
        system.sync_file(file)
    system.rename(partial, path)


def _bytes_on_disk(path: Path) -> int:
    """Return how many bytes of a finished or partial file are synced, and so would survive a power cut."""
    if path.exists():
        return path.stat().st_size
    partial, synced = _beside(path, "partial"), _beside(path, "synced")
    num_bytes: int = json.loads(synced.read_bytes()) if partial.exists() and synced.exists() else 0
    return num_bytes if num_bytes and partial.stat().st_size >= num_bytes else 0


def _beside(path: Path, kind: str) -> Path:
    return path.with_name(f".{path.name}.{kind}")
