"""The full machine check: a tiny model is trained, resumed and exported on the device that real runs will use."""

import contextlib
import math
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypedDict

from lowmem_ui import failures, folders, system
from lowmem_ui.api import running
from lowmem_ui.api.exporting import export
from lowmem_ui.api.preparing import train
from lowmem_ui.api.trials import require_idle
from lowmem_ui.errors import InputError, JobError
from lowmem_ui.privacy import redacted
from lowmem_ui.runs.checks import REHEARSAL, Diagnosis, RehearsalRequest
from lowmem_ui.runs.doctor import diagnose
from lowmem_ui.runs.folder import RunFolder, is_run
from lowmem_ui.runs.history import history_of
from lowmem_ui.runs.status import Status
from lowmem_ui.words import duration_in_words

_STARVED_AFTER, _STOPPED_AFTER, _LAST_STEP = 2, 6, 12
_RECIPE = {"max_steps": _LAST_STEP, "batch_size": 4, "lr": 3e-3, "eval_fraction": 0.05, "samples": 0}
_RESUME_SECONDS = 300
_LOSS_TOLERANCE = 0.02  # Wide enough for 16-bit arithmetic that is done in a different order.


class Checkup(TypedDict):
    activity: str
    done: int
    total: int
    diagnosis: Diagnosis | None  # Set only in the last update.


def check_machine() -> Iterator[Checkup]:
    """Yield the check's progress, and finally its diagnosis. It needs no network, and leaves no run behind."""
    require_idle("the check")
    started = time.monotonic()
    with contextlib.closing(_Rehearsal()) as rehearsal:
        stages = rehearsal.stages()
        total = len(stages) + 1
        yield {"activity": "Trying the libraries", "done": 0, "total": total, "diagnosis": None}
        diagnosis = diagnose(tiny_model=rehearsal.model)
        can_go_on = (rehearsal.model / "model.safetensors").exists()
        for done, (title, stage) in enumerate(stages.items(), 1):
            if not can_go_on:
                diagnosis["facts"][title] = "not tried"
                continue
            yield {"activity": title, "done": done, "total": total, "diagnosis": None}
            try:
                diagnosis["facts"][title] = f"works ({stage()})"
            except Exception as error:  # Any failure belongs in the report.
                cause = str(error) if isinstance(error, InputError | JobError) else failures.one_line(error)
                diagnosis["facts"][title], can_go_on = "failed", False
                diagnosis["problems"].append(redacted(f"{title} failed. {cause}"))
    diagnosis["facts"]["The check took"] = duration_in_words(time.monotonic() - started)
    yield {"activity": "", "done": total, "total": total, "diagnosis": diagnosis}


class _Rehearsal:
    """Two runs of one recipe. The second runs out of memory, stops and resumes, and must end at the first's loss."""

    def __init__(self) -> None:
        self._folder = folders.unused(folders.trials(), "checkup")
        self._folder.mkdir(parents=True)
        self.model = self._folder / "tiny-model"
        self._undisturbed, self._disturbed = self._folder / "undisturbed", self._folder / "disturbed"
        self._job = REHEARSAL.results(
            RehearsalRequest(
                undisturbed=self._undisturbed,
                disturbed=self._disturbed,
                starve_after=_STARVED_AFTER,
                stop_after=_STOPPED_AFTER,
            )
        )

    def stages(self) -> dict[str, Callable[[], str]]:
        """Return the stages by title. Each returns a description of what it measured, or raises."""
        return {
            "Reading data": self._prepare,
            "Training": self._train,
            "Recovering from lack of memory": self._recover,
            "Saving and resuming": self._resume,
            "Exporting a GGUF": self._export,
        }

    def close(self) -> None:
        self._job.close()
        if is_run(self._disturbed):
            running.stop(self._disturbed, force=True)
        with contextlib.suppress(OSError):  # It lies in the cache, and is a few megabytes.
            system.remove_folder(self._folder)

    def _prepare(self) -> str:
        train(self.model, folders.SAMPLE_DATA, self._undisturbed, start=False, **_RECIPE)  # type: ignore[arg-type]
        shutil.copytree(self._undisturbed, self._disturbed)
        return "the sample"

    def _train(self) -> str:
        next(self._job)
        first, *_, last = (each["loss"] for each in _ended(self._undisturbed, "finished")["eval_losses"])
        if not last < first:
            raise JobError(f"The loss did not fall: it went from {first:.3f} to {last:.3f}.")
        return f"the loss fell from {first:.3f} to {last:.3f}"

    def _recover(self) -> str:
        list(self._job)
        _ended(self._disturbed, "stopped")
        with history_of(RunFolder(self._disturbed)) as history:
            if not history.has_lacked_memory:
                raise JobError("An allocation that no machine could serve did not fail.")
        return f"step {_STARVED_AFTER + 1} was repeated with less"

    def _resume(self) -> str:
        deadline = time.monotonic() + _RESUME_SECONDS
        for status in running.follow(running.resume(self._disturbed)):
            if status["state"] in ("queued", "waiting") or time.monotonic() > deadline:
                raise JobError(f"The run did not get to its end. It said: {status['activity']}")
        loss, expected = (
            _ended(run, "finished")["eval_losses"][-1]["loss"] for run in (self._disturbed, self._undisturbed)
        )
        if not math.isclose(loss, expected, rel_tol=_LOSS_TOLERANCE):
            raise JobError(f"The run ended at a loss of {loss:.3f}, and an undisturbed one at {expected:.3f}.")
        return f"a new process went on from step {_STOPPED_AFTER} to a loss of {loss:.3f}"

    def _export(self) -> str:
        check = export(self._disturbed, self._folder / "export", to="gguf")["check"]
        if check["verdict"] not in ("same", "close"):
            raise JobError(check["text"])
        return f"it predicts as the run does at {check['agreement']:.0%} of places"


def _ended(run: Path, state: str) -> Status:
    status = running.status(run)
    if status["state"] != state:
        raise JobError(status["activity"] or f"The run was {status['state']} at step {status['step']}.")
    return status
