"""A run that exists. These calls only read its folder and leave requests in it, so any process may make them."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from lowmem_ui.errors import InputError, JobError
from lowmem_ui.folders import PathLike
from lowmem_ui.plan.settings import Budget, parse
from lowmem_ui.runs import checkpoints, supervisor
from lowmem_ui.runs.folder import RunFolder, all_runs, find_run
from lowmem_ui.runs.status import LIVE_STATES, Status, read_status

_POLL_SECONDS = 0.2


def runs() -> list[str]:
    """The folders of all runs, newest first."""
    return [str(run.path) for run in all_runs()]


def status(run: PathLike) -> Status:
    return read_status(find_run(run))


def follow(run: PathLike) -> Iterator[Status]:
    """The run's status a few times a second, until it has ended. Leaving early does not touch the run."""
    folder = find_run(run)
    while (latest := read_status(folder))["state"] in LIVE_STATES:
        yield latest
        time.sleep(_POLL_SECONDS)
    yield latest


def wait(run: PathLike) -> Status:
    """Return the run's status once it has ended, in whatever way."""
    return deque(follow(run), maxlen=1)[0]


def stop(run: PathLike, *, force: bool = False) -> Status:
    """Save, and return once stopped. If the save fails the run goes on, unless `force` gives up the last steps."""
    folder = find_run(run)
    if folder.is_live():
        if force:
            folder.force_request.touch()
        folder.stop_request.touch()
    while folder.is_live():
        if not folder.stop_request.exists():  # Withdrawn by the worker.
            raise JobError(
                "The run cannot save, so it goes on rather than lose its last steps. "
                "Free some space on its disk and stop it again, or give those steps up with --force."
            )
        time.sleep(_POLL_SECONDS)
    return read_status(folder)


def resume(run: PathLike, **budget: Any) -> str:
    """Go on from the newest good checkpoint, perhaps with other memory settings. Returns the run's folder."""
    folder = find_run(run)
    if folder.is_live():
        raise InputError(f"{folder.path.name} is already running. Change its memory settings with `lowmem limit`.")
    _change_budget(folder, budget)
    if not checkpoints.is_whole(folder.adapter):
        folder.record.base.tensors()  # Refuses a model that is gone or has changed.
        supervisor.launch(folder)
    return str(folder.path)


def limit(run: PathLike, **budget: Any) -> None:
    """Change memory settings. A live run follows within a layer's work; "auto" lifts a limit."""
    _change_budget(find_run(run), budget)


def _change_budget(folder: RunFolder, given: dict[str, Any]) -> None:
    if changes := {name: value for name, value in given.items() if value is not None}:
        folder.write_budget(parse(Budget, {**(folder.read_budget() or Budget()).model_dump(), **changes}))
