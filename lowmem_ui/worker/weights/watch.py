"""Notices when a file of frozen weights changes under a run or an export, which reads it as it goes."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from lowmem_ui import checksums


class WeightsChanged(Exception):
    """Only a new process verifies the files again. It rebuilds a cache, and refuses a base that has changed."""


class WeightWatch:
    def __init__(self) -> None:
        self._stamps: dict[Path, checksums.Stamp | None] = {}

    def add(self, paths: Iterable[Path]) -> None:
        """A file that is watched already keeps its first stamp."""
        self._stamps = {path: _stamp(path) for path in paths} | self._stamps

    def require_unchanged(self) -> None:
        """To be called after the weights were read, and before anything that came of them is kept."""
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise WeightsChanged(f"{path} has changed or gone. Nothing that came of it is kept.")


def _stamp(path: Path) -> checksums.Stamp | None:
    with contextlib.suppress(OSError):
        return checksums.stamp_of(path)
    return None
