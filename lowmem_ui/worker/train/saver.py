"""Saves checkpoints when they are due. No failure to save ever stops the training."""

import errno
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from lowmem_ui.plan.saving import save_interval_seconds
from lowmem_ui.runs import checkpoints, milestones
from lowmem_ui.runs.events import Report
from lowmem_ui.runs.folder import RunFolder, is_run
from lowmem_ui.words import in_words
from lowmem_ui.worker.train.checkpoint import State

_RETRY_SECONDS = 5
_GUESSED_BYTES_PER_SECOND = 200e6  # Until a save has been timed.


class Saver:
    def __init__(
        self, run: RunFolder, report: Report, live_state: Callable[[], State], step: int, state_bytes: int
    ) -> None:
        self._run, self._report, self._live_state, self._state_bytes = run, report, live_state, state_bytes
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="save")
        self._writing: Future[None] | None = None
        self.saved_step = step
        self._tried_at = time.monotonic()
        self._save_seconds = state_bytes / _GUESSED_BYTES_PER_SECOND
        self._fault_at: float | None = None
        self._is_urgent = self._is_failing = False

    def interval_seconds(self, headroom_bytes: int) -> float:
        since_fault = None if self._fault_at is None else time.monotonic() - self._fault_at
        return save_interval_seconds(headroom_bytes, self._save_seconds, since_fault)

    def after_fault(self) -> None:
        """Save at the next step, so that a fault that keeps coming back still lets the run advance."""
        self._fault_at, self._is_urgent = time.monotonic(), True

    def offer(self, step: int, *, every: int | None, interval_seconds: float, snapshot: bool) -> None:
        waited_seconds = time.monotonic() - self._tried_at
        is_due = step % every == 0 if every else waited_seconds >= interval_seconds
        is_due |= self._is_urgent or (self._is_failing and waited_seconds >= _RETRY_SECONDS)
        if self._writing and (is_due or self._writing.done()) and not self._finish_writing():
            is_due, snapshot = True, False
        if not is_due or step == self.saved_step:
            return
        if not snapshot or self._is_failing or not self._start_writing(step):
            self.save_now(step)

    def save_now(self, step: int) -> bool:
        """Write the live tensors one by one, and say whether `step` is now saved."""
        self._finish_writing()
        return step == self.saved_step or self._guarded(
            step, lambda: self._write(self._live_state(), step, time.monotonic())
        )

    def save_result(self, step: int) -> bool:
        self.save_now(step)
        return self._guarded(step, lambda: self._live_state().write(self._present_run().adapter, with_optimizer=False))

    def save_milestone(self, step: int, *, is_marked: bool) -> None:
        try:
            target = checkpoints.path_of(self._present_run().milestones, step)
            if is_marked:
                milestones.mark(target)
            self._live_state().write(target, with_optimizer=False)
            milestones.prune(self._run.milestones)
        except (OSError, RuntimeError, MemoryError) as error:
            self._report("note", step=step, text=f"The adapter of step {step} was not kept. {self._explain(error)}")

    def _present_run(self) -> RunFolder:
        """Writing where a run's drive used to be would make a folder that hides the result once the drive is back."""
        if not is_run(self._run.path):
            raise FileNotFoundError(errno.ENOENT, "the run's folder is gone")
        return self._run

    def _start_writing(self, step: int) -> bool:
        started = time.monotonic()
        try:
            self._writing = self._writer.submit(self._write, self._live_state().snapshot(), step, started)
        except (RuntimeError, MemoryError):
            text = "There was no memory for a quick snapshot, so this save went tensor by tensor through the CPU."
            self._report("note", step=step, text=text)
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
        self._report("saved", step=step)
        checkpoints.prune(self._run.checkpoints, target)
        self._save_seconds = time.monotonic() - started

    def _guarded(self, step: int, write: Callable[[], None]) -> bool:
        self._is_urgent = False
        try:
            write()
        except (OSError, RuntimeError, MemoryError) as error:
            if not self._is_failing:
                self._report("note", step=step, text=self._explain(error))
            self._is_failing, self._fault_at = True, time.monotonic()
        else:
            if self._is_failing:
                self._report("note", step=step, text=f"Saving works again. Step {step} is saved.")
            self._is_failing = False
        self._tried_at = time.monotonic()
        return not self._is_failing

    def _explain(self, error: BaseException) -> str:
        safe = f"Step {self.saved_step} is saved" if self.saved_step else "Nothing is saved yet,"
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = f"The disk holding {self._run.path} is full ({in_words(self._state_bytes)} needed)."
            return f"{cause} {safe} and training goes on. Free some space, and saving resumes by itself."
        reason = error.strerror if isinstance(error, OSError) and error.strerror else repr(error)[:200]
        return f"A save to {self._run.path} failed ({reason}). {safe} and training goes on. It will be tried again."


class NoSaver(Saver):
    """For a rank other than the leader, which holds nothing that the leader does not."""

    def offer(self, step: int, *, every: int | None, interval_seconds: float, snapshot: bool) -> None:
        pass

    def save_now(self, step: int) -> bool:
        return True

    def save_result(self, step: int) -> bool:
        return True

    def save_milestone(self, step: int, *, is_marked: bool) -> None:
        pass
