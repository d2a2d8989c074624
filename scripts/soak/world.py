"""The folders and processes that a walk plays in, and what it must go on finding there."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import psutil

from lowmem_ui import folders
from lowmem_ui.runs import checkpoints
from lowmem_ui.runs.folder import OWNER, RunFolder
from lowmem_ui.runs.progress import Progress

STEPS = 80
SETTINGS: dict[str, Any] = {
    "max_steps": STEPS, "rank": 4, "batch_size": 2, "lr": 1e-3, "dropout": 0.1, "eval_fraction": 0.15, "eval_every": 25,
    "samples": 0, "vram": 0,
}  # fmt: skip


@dataclass
class World:
    root: Path
    model: Path
    data: Path
    server: psutil.Process  # Every process of the product is its child.
    references: dict[str, RunFolder] = field(default_factory=dict)  # Undisturbed, with every step kept. By quant.
    saved: dict[int, int] = field(default_factory=dict)  # The furthest good save seen in a folder, by its inode.
    kept: set[tuple[int, str]] = field(default_factory=set)  # The inode of a run's folder, and a milestone's name.
    users_files: list[tuple[IO[bytes], bytes]] = field(default_factory=list)  # Held open, to follow them anywhere.
    original_weights: bytes | None = None  # Set while the model's own are damaged.
    compared: set[int] = field(default_factory=set)
    worst_distance: float = 0
    _pins: dict[int, int] = field(default_factory=dict)

    @property
    def drive(self) -> Path:
        """Where the second drive is while it is plugged in."""
        return self.root / "drive"

    @property
    def unplugged(self) -> Path:
        return self.root / "unplugged"

    def runs(self) -> list[RunFolder]:
        return _found([folders.runs(), self.root / "elsewhere"])

    def backups(self) -> list[RunFolder]:
        return [run for run in _found([self.drive, self.unplugged]) if (run.path / OWNER).exists()]

    def exports(self) -> list[Path]:
        return sorted(record.parent for record in self.root.glob("exports/[!.]*/export.json"))

    def identity(self, run: RunFolder) -> int:
        """A folder's inode. The folder is held open, so that no later one is given the same."""
        if (inode := run.path.stat().st_ino) not in self._pins:
            self._pins[inode] = os.open(run.path, os.O_RDONLY)
        return inode

    def forget(self, identity: int) -> None:
        self.saved.pop(identity, None)
        self.kept = {each for each in self.kept if each[0] != identity}

    def holders(self, *lock_names: str) -> Iterator[tuple[psutil.Process, Path]]:
        """The processes that the system lists as having one of these locks open, each with its run's folder."""
        for process in self.server.children():
            with contextlib.suppress(psutil.Error):
                paths = [Path(file.path) for file in process.open_files()]
                yield from ((process, path.parent) for path in paths if path.name in lock_names)


def newest_save(run: RunFolder) -> tuple[int, Path | None]:
    result = run.adapter if checkpoints.is_whole(run.adapter) else None
    adapter = result or checkpoints.newest_whole(run.checkpoints)
    return (Progress.of(adapter).step if adapter else 0), adapter


def _found(parents: list[Path]) -> list[RunFolder]:
    return [RunFolder(record.parent) for parent in parents for record in sorted(parent.glob("[!.]*/run.json"))]
