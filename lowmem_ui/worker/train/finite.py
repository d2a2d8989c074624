"""Keeps NaN and infinity out of the adapter, and in fp16 keeps the loss scale as high as it can be."""

import math

from lowmem_ui.errors import JobError
from lowmem_ui.protocol import Notice
from lowmem_ui.runs.events import Report
from lowmem_ui.runs.progress import Progress
from lowmem_ui.worker.train.requests import Requests
from lowmem_ui.worker.train.saver import Saver

_MOST_TRIES = 3
_STEPS_BEFORE_SCALE_GROWS = 200


class OverflowsFp16(Exception):
    """The model's own forward pass leaves fp16's range, which no loss scale can mend."""


class FiniteGuard:
    def __init__(self, progress: Progress, saver: Saver, requests: Requests, report: Report) -> None:
        self._progress, self._saver, self._requests, self._report = progress, saver, requests, report
        self._tries = 0

    def accepts(self, loss: float, gradient_norm: float) -> bool:
        """Return whether the step may be applied; if not, it must be repeated. Raises if repeating would not help."""
        progress = self._progress
        if math.isfinite(loss) and math.isfinite(gradient_norm):
            return True
        if progress.compute == "fp16" and math.isfinite(loss) and progress.loss_scale > 1:
            progress.loss_scale, progress.steps_since_overflow = progress.loss_scale / 2, 0
            return False
        self._saver.save_after_fault()
        self._leave_fp16()
        what, self._tries = "gradient" if math.isfinite(loss) else "loss", self._tries + 1
        if self._tries == _MOST_TRIES:
            raise JobError(
                f"The {what} of step {progress.step + 1} was not a finite number, {_MOST_TRIES} times running. It "
                f"never reached the adapter, and step {self._saver.saved_step} is saved. Start a new run with a lower "
                "learning rate, or download the model again in case it is damaged."
            )
        text = f"The next step's {what} was not a finite number. The adapter is untouched, and the step is repeated."
        self._report(Notice(text, progress.step))
        return False

    def took_step(self) -> None:
        progress, self._tries = self._progress, 0
        progress.steps_since_overflow += 1
        if progress.compute == "fp16" and progress.steps_since_overflow % _STEPS_BEFORE_SCALE_GROWS == 0:
            progress.loss_scale *= 2

    def skip_evaluation(self) -> None:
        """Handle a held-out loss that is not finite: switch from fp16 to fp32, or else report that it is left out."""
        self._leave_fp16()
        self._report(Notice("The held-out loss was not a finite number, and is left out.", self._progress.step))

    def _leave_fp16(self) -> None:
        if self._progress.compute == "fp16":
            self._requests.save_before_leaving()
            raise OverflowsFp16
