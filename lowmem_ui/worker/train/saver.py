"""Saves checkpoints when they are due. No failure to save ever stops the training."""

import errno
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from lowmem_ui.plan.saving import save_interval_seconds
from lowmem_ui.protocol import Notice
from lowmem_ui.runs import checkpoints, milestones
from lowmem_ui.runs.events import Report, Saved, SaveIntervalSet
from lowmem_ui.runs.folder import RunFolder, is_run
from lowmem_ui.runs.progress import Progress
from lowmem_ui.settings.schema import Budget
from lowmem_ui.words import in_words
from lowmem_ui.worker.train.checkpoint import State

_RETRY_SECONDS = 5
_GUESSED_BYTES_PER_SECOND = 200e6  # Assumed until a save has been timed.


class Saver:
    def __init__(self, run: RunFolder, report: Report, progress: Progress, state_bytes: int) -> None:
        self._run, self._report, self._progress, self._state_bytes = run, report, progress, state_bytes
        self.live_state: Callable[[], State] | None = None  # Until the adapter is loaded, there is nothing to save.
        self.saved_step = progress.step
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="save")
        self._writing: Future[None] | None = None
        self._tried_at = time.monotonic()
        self._save_seconds = state_bytes / _GUESSED_BYTES_PER_SECOND
        self._reported_interval = 0.0
        self._fault_at: float | None = None
        self._is_urgent = self._is_failing = False

    @property
    def step(self) -> int:
        return self._progress.step

    def interval_seconds(self, budget: Budget, headroom_bytes: int) -> float:
        """Return the seconds between saves, and report any change. It is 0 if the user has set an interval in steps."""
        since_fault = None if self._fault_at is None else time.monotonic() - self._fault_at
        seconds = 0 if budget.save_every else save_interval_seconds(headroom_bytes, self._save_seconds, since_fault)
        if not math.isclose(seconds, self._reported_interval, rel_tol=0.05):
            self._reported_interval = seconds
            self._report(SaveIntervalSet(round(seconds, 1) or None))
        return seconds

    def offer(self, budget: Budget, headroom_bytes: int, *, snapshot: bool) -> None:
        """Save this step if a save is due."""
        waited_seconds, seconds = time.monotonic() - self._tried_at, self.interval_seconds(budget, headroom_bytes)
        is_due = self.step % budget.save_every == 0 if budget.save_every else waited_seconds >= seconds
        is_due |= self._is_urgent or (self._is_failing and waited_seconds >= _RETRY_SECONDS)
        if self._writing and (is_due or self._writing.done()) and not self._finish_writing():
            is_due, snapshot = True, False
        if not is_due or self.step == self.saved_step:
            return
        if not snapshot or self._is_failing or not self._start_writing():
            self.save_now()

    def save_after_fault(self) -> None:
        """Save now, and again after the next step, so that the run makes progress even if the fault recurs."""
        self.save_now()
        self._fault_at, self._is_urgent = time.monotonic(), True

    def save_now(self) -> bool:
        """Write the live tensors one by one, and say whether this step is now saved."""
        self._finish_writing()
        is_saved = self.step == self.saved_step
        return is_saved or self._guarded(lambda: self._write(self._state(), self.step, time.monotonic()))

    def save_result(self) -> bool:
        """Save a checkpoint and then the final adapter, and return whether the adapter was written."""
        self.save_now()
        return self._guarded(lambda: self._state().write(self._present_run().adapter, with_optimizer=False))

    def save_milestone(self, *, is_marked: bool) -> None:
        """Keep this step's adapter: for good if `is_marked`, and otherwise only while it is the best."""
        try:
            target = checkpoints.path_of(self._present_run().milestones, self.step)
            if is_marked:
                milestones.mark(target)
            self._state().write(target, with_optimizer=False)
            milestones.prune(self._run.milestones)
        except (OSError, RuntimeError, MemoryError) as error:
            self._note(f"The adapter of step {self.step} was not kept. {self._explain(error)}")

    def _state(self) -> State:
        assert self.live_state
        return self.live_state()

    def _present_run(self) -> RunFolder:
        """Return the run's folder, or raise if it has gone.

        Writing where its drive used to be would make a folder that hides the result once the drive is back.
        """
        if not is_run(self._run.path):
            raise FileNotFoundError(errno.ENOENT, "the run's folder is gone")
        return self._run

    def _start_writing(self) -> bool:
        started = time.monotonic()
        try:
            self._writing = self._writer.submit(self._write, self._state().snapshot(), self.step, started)
        except (RuntimeError, MemoryError):
            self._note("There was no memory for a quick snapshot, so this save went tensor by tensor through the CPU.")
            return False
        self._tried_at, self._is_urgent = started, False
        return True

    def _finish_writing(self) -> bool:
        """Wait for the background write, if there is one. False if it failed."""
        writing, self._writing = self._writing, None
        return writing is None or writing.exception() is None

    def _write(self, state: State, step: int, started: float) -> None:
        target = checkpoints.path_of(self._present_run().checkpoints, step)
        state.write(target)
        self.saved_step = step
        self._report(Saved(step))
        checkpoints.prune(self._run.checkpoints, target)
        self._save_seconds = time.monotonic() - started

    def _guarded(self, write: Callable[[], None]) -> bool:
        self._is_urgent = False
        try:
            write()
        except (OSError, RuntimeError, MemoryError) as error:
            if not self._is_failing:
                self._note(self._explain(error))
            self._is_failing, self._fault_at = True, time.monotonic()
        else:
            if self._is_failing:
                self._note(f"Saving works again. Step {self.step} is saved.")
            self._is_failing = False
        self._tried_at = time.monotonic()
        return not self._is_failing

    def _note(self, text: str) -> None:
        self._report(Notice(text, self.step))

    def _explain(self, error: BaseException) -> str:
        safe = f"Step {self.saved_step} is saved" if self.saved_step else "Nothing is saved yet,"
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = f"The disk holding {self._run.path} is full ({in_words(self._state_bytes)} needed)."
            return f"{cause} {safe} and training goes on. Free some space, and saving resumes by itself."
        reason = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)[:200]
        return f"A save to {self._run.path} failed ({reason}). {safe} and training goes on. It will be tried again."


class NoSaver(Saver):
    """A saver that writes nothing, for ranks other than the leader, whose state is the same as the leader's."""

    def offer(self, budget: Budget, headroom_bytes: int, *, snapshot: bool) -> None:
        pass

    def save_now(self) -> bool:
        return True

    def save_result(self) -> bool:
        return True

    def save_milestone(self, *, is_marked: bool) -> None:
        pass
