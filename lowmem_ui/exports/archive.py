"""A folder as a zip that is made as it is sent, so that it takes neither memory nor disk."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lowmem_ui import system


def zipped(folder: Path) -> Iterator[bytes]:
    outlet = _Outlet()
    with zipfile.ZipFile(outlet, "w") as archive:  # Weights do not compress.
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            entry = zipfile.ZipInfo.from_file(path, path.relative_to(folder.parent), strict_timestamps=False)
            with archive.open(entry, "w") as member:
                for chunk in system.read_chunks(path):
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
