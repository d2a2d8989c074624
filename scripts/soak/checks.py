"""What must hold after every move. Runs go on while they are looked at, so a check may take a moment to come true."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from safetensors.torch import load

from lowmem_ui import api
from lowmem_ui.api import exporting
from lowmem_ui.runs import checkpoints
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.runs.progress import Progress
from scripts.soak.world import World, newest_save
from tests.support import stock

_SETTLING_SECONDS = 20
_ROUNDING = 1e-3


def check_everything(world: World) -> None:
    for check in (_users_files_are_untouched, _no_save_is_lost, _statuses_are_true, _results_are_the_undisturbed_ones):
        eventually(lambda: check(world))  # noqa: B023 (it is called at once)


def eventually(check: Callable[[], None], seconds: float = _SETTLING_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return check()
        except (AssertionError, OSError, api.InputError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _users_files_are_untouched(world: World) -> None:
    for file, content in world.users_files:
        is_there = os.fstat(file.fileno()).st_nlink > 0
        assert is_there and os.pread(file.fileno(), 2**20, 0) == content, f"The user's {file.name} has been changed."
    assert not (world.unplugged.exists() and world.drive.exists()), "A drive that is away was made anew."


def _no_save_is_lost(world: World) -> None:
    runs = {world.identity(run): run for run in [*world.runs(), *world.backups()]}
    for identity, step in world.saved.items():
        assert identity in runs, f"A run or a backup with step {step} is gone."
        assert newest_save(runs[identity])[0] >= step, f"{runs[identity].path} has lost step {step}."
    for identity, name in world.kept:
        assert checkpoints.is_whole(runs[identity].milestones / name), (
            f"{runs[identity].path} has lost its kept {name}."
        )
    world.saved |= {identity: max(newest_save(run)[0], world.saved.get(identity, 0)) for identity, run in runs.items()}


def _statuses_are_true(world: World) -> None:
    live = {folder for _, folder in world.holders("supervisor.lock", "worker.lock")}
    assert live <= {run.path for run in world.runs()}, f"A process works on something that is no run: {live}"
    for run in world.runs():
        status, (step, adapter) = api.status(run.path), newest_save(run)
        assert status["is_live"] == (run.path in live), f"{run.path} is wrongly {status['state']}."
        assert status["is_live"] == (status["state"] in ("queued", "starting", "running", "waiting"))
        assert status["worker_pid"] is None or psutil.pid_exists(status["worker_pid"]), f"{run.path}'s worker is gone."
        if not status["is_live"]:
            assert (status["state"] == "finished") == (adapter == run.adapter), f"{run.path} is {status['state']}."
            assert status["step"] >= step, f"{run.path} shows step {status['step']}, and has saved {step}."
    for export in exporting.exports():
        assert export["state"] != "failed" or export["error"], f"{export['folder']} failed without a word."
        verdict = export["result"] and export["result"]["check"]["verdict"]
        assert verdict not in ("weakened", "lost", "other_base"), export


def _results_are_the_undisturbed_ones(world: World) -> None:
    for run in [*world.runs(), *world.backups()]:
        if checkpoints.is_whole(run.adapter) and world.identity(run) not in world.compared:
            compare(world, run.adapter)
            world.compared.add(world.identity(run))
    for folder in world.exports():
        if (folder / checkpoints.PROGRESS).exists():
            compare(world, folder)


def compare(world: World, adapter: Path) -> None:
    """With what a run that met no fault had learned by the same step."""
    progress = Progress.of(adapter)
    reference: RunFolder = world.references[progress.quant]
    sides = (adapter, checkpoints.path_of(reference.milestones, progress.step))
    weights = (load((side / checkpoints.ADAPTER_WEIGHTS).read_bytes()) for side in sides)
    distance = stock.distance(*({key: each[key] for key in each if "lora_B" in key} for each in weights))
    assert distance < _ROUNDING, f"{adapter} is {distance:.1e} off at step {progress.step}."
    world.worst_distance = max(world.worst_distance, distance)
