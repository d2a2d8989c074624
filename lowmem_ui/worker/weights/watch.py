"""Notices when a file of frozen weights changes under a run or an export, which reads it as it goes."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from lowmem_ui import checksums


class WeightsChanged(Exception):
    """A weight file changed while in use.

    Only a new process verifies the files again: it rebuilds a changed cache, and refuses a changed base model.
    """


class WeightWatch:
    def __init__(self) -> None:
        self._stamps: dict[Path, checksums.Stamp | None] = {}

    def add(self, paths: Iterable[Path]) -> None:
        """Start watching these files. One that is watched already is still compared with its first state."""
        self._stamps = {path: _stamp(path) for path in paths} | self._stamps

    def require_unchanged(self) -> None:
        """Raise if a watched file has changed. Call it after reading weights, and before keeping any result of them."""
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise WeightsChanged(f"{path} has changed or gone. Nothing that came of it is kept.")


def _stamp(path: Path) -> checksums.Stamp | None:
    with contextlib.suppress(OSError):
        return checksums.stamp_of(path)
    return None
