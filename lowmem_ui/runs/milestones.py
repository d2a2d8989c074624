"""Adapters that outlive their checkpoints: the best by held-out loss, and those that are marked to be kept."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

from lowmem_ui import system
from lowmem_ui.errors import InputError
from lowmem_ui.runs import checkpoints
from lowmem_ui.runs.checkpoints import OPTIMIZER
from lowmem_ui.runs.progress import Progress


def whole(folder: Path) -> list[Path]:
    return [path for path in checkpoints.listed(folder) if checkpoints.is_whole(path, thorough=False)]


def best(milestones: list[Path]) -> tuple[Path, float] | None:
    """With its held-out loss. Each holds its own, so this does not rest on the run's events."""
    losses = {}
    for path in milestones:
        with contextlib.suppress(OSError, InputError):
            lowest = Progress.of(path).lowest.get("held-out")
            if lowest and lowest.step == checkpoints.step_of(path):
                losses[path] = lowest.loss
    return min(losses.items(), key=lambda entry: entry[1], default=None)


def mark(milestone: Path) -> None:
    """The mark lies beside the folder, so it stays when a resumed run writes the same step again."""
    milestone.parent.mkdir(exist_ok=True)
    mark_of(milestone).touch()


def mark_of(milestone: Path) -> Path:
    return milestone.with_suffix(".kept")


def prune(folder: Path, remove: Callable[[Path], None] = checkpoints.remove) -> None:
    found = best(whole(folder))
    for path in checkpoints.listed(folder):
        if found and path != found[0] and not mark_of(path).exists():
            with contextlib.suppress(OSError):
                remove(path)


def copy_adapter(checkpoint: Path, target: Path) -> None:
    """All of a checkpoint but the optimizer's state, which is two thirds of it."""
    names = json.loads((checkpoint / checkpoints.MANIFEST).read_bytes())
    checkpoints.commit(target, {name: system.read_chunks(checkpoint / name) for name in names if name != OPTIMIZER})
