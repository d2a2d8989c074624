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
    """Return the milestones whose files have the sizes in their manifests, oldest first."""
    return [path for path in checkpoints.listed(folder) if checkpoints.is_whole(path, thorough=False)]


def best(milestones: list[Path]) -> tuple[Path, float] | None:
    """Return the milestone with the lowest held-out loss, and that loss.

    Each milestone stores its own loss, so this does not depend on the run's events.
    """
    losses = {}
    for path in milestones:
        with contextlib.suppress(OSError, InputError):
            lowest = Progress.of(path).lowest.get("held-out")
            if lowest and lowest.step == checkpoints.step_of(path):
                losses[path] = lowest.loss
    return min(losses.items(), key=lambda entry: entry[1], default=None)


def mark(milestone: Path) -> None:
    """Protect a milestone from pruning. The marker lies beside the folder, so it survives a rewrite of that step."""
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
    """Copy a checkpoint without the optimizer's state, which makes up two thirds of its size."""
    names = json.loads((checkpoint / checkpoints.MANIFEST).read_bytes())
    checkpoints.commit(target, {name: system.read_chunks(checkpoint / name) for name in names if name != OPTIMIZER})
