"""Streams an export as a zip file, built as it is sent so that it takes neither memory nor disk."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowmem_ui import system
from lowmem_ui.exports.contents import shareable


def zipped(folder: Path) -> Iterator[bytes]:
    """Return an export's zip file as chunks. An incomplete export is refused at once, before anything is sent."""
    return _chunks(folder, shareable(folder))


def _chunks(folder: Path, files: dict[str, Path | bytes]) -> Iterator[bytes]:
    outlet = _Outlet()
    with zipfile.ZipFile(outlet, "w") as archive:  # Weights do not compress.
        for name, source in files.items():
            entry = zipfile.ZipInfo.from_file(folder / name, f"{folder.name}/{name}", strict_timestamps=False)
            with archive.open(entry, "w") as member:
                for chunk in [source] if isinstance(source, bytes) else system.read_chunks(source):
                    member.write(chunk)
                    yield outlet.drain()
    yield outlet.drain()


class _Outlet(io.RawIOBase):
    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def write(self, chunk: Any, /) -> int:
        self._chunks.append(bytes(chunk))
        return len(chunk)

    def drain(self) -> bytes:
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)
