"""The training loop."""

import math
import time
from collections.abc import Callable
from functools import partial

from lowmem_ui import system
from lowmem_ui.data.tokens import HELD_OUT, TRAINING, RowFile
from lowmem_ui.errors import JobError
from lowmem_ui.plan.layout import Layout
from lowmem_ui.plan.schedule import Schedule
from lowmem_ui.runs.events import Report
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.worker.device import DTYPES, Device
from lowmem_ui.worker.model.adapter import Adapter
from lowmem_ui.worker.model.streamed import StreamedModel
from lowmem_ui.worker.train import optimizer
from lowmem_ui.worker.train.checkpoint import State, Tensors, restore, start_from
from lowmem_ui.worker.train.objective import Crew, Objective, Preference, Totals
from lowmem_ui.worker.train.sampler import Sampler
from lowmem_ui.worker.train.saver import NoSaver, Saver
from lowmem_ui.worker.train.start import Start, progress_reporter
from lowmem_ui.worker.train.step import Stepper
from lowmem_ui.worker.train.steward import Steward
from lowmem_ui.worker.train.team import Team

_NON_FINITE_TRIES = 3
_STEPS_BEFORE_SCALE_GROWS = 200
_HELD_OUT_ROWS_AT_ONCE = 256
_HOLD_RETRY_SECONDS = 2
_SMOOTHING = 0.1


class Stopped(Exception):
    """The user asked the run to stop, and it is saved."""


class Paused(Exception):
    """The user wants the memory for a while, and the run is saved. Only ending the process frees all of it."""


class Interrupted(Exception):
    """The system asked the process to end, and the run is saved if it could be."""


class OverflowsFp16(Exception):
    """The model's own forward pass leaves fp16's range, which no loss scale can mend."""


class Training:
    def __init__(
        self, run: RunFolder, device: Device, team: Team, start: Start, report: Report, must_end: Callable[[], bool]
    ) -> None:
        self._run, self._device, self._start, self._report, self._must_end = run, device, start, report, must_end
        self._team, self._recipe, self._progress = team, run.record.recipe, start.progress
        self._stepper: Stepper | None = None
        self._reported_interval = 0.0
        self.saver = (Saver if team.leads else NoSaver)(
            run, report, self._live_state, self.step, start.work.state_bytes
        )
        self.steward = Steward(run, device, start.work, report, self)
        self._sampler = Sampler(run, start.work, self.steward, start.progress, report) if team.leads else None
        self._training, self._held_out = self._objective(TRAINING), self._objective(HELD_OUT)
        self._schedule = Schedule(self._recipe, len(self._training.examples))

    @property
    def step(self) -> int:
        return self._progress.step

    def run(self) -> None:
        stepper = self._stepper = self.steward.attempt(self._load)
        of_adapter = (tensor for state in stepper.adapter.layers for tensor in vars(state).values())
        self._team.follow_leader([*of_adapter, *self._objective_state().values()], self.check_requests)
        self._report("activity", state="running", text="Training")
        while True:
            if self._schedule.evaluates_after(self.step):
                self._evaluate(stepper)
            if self.step == self._schedule.total_steps or self._stops_early():
                break
            seconds = self._take_step(stepper, self.step + 1)
            self._offer_save()
            if self._sampler:
                self._sampler.after_step(stepper, seconds)
        self._team.disband()
        self._hold_until(self.saver.save_result)
        if self._sampler:
            self._sampler.at_the_end(stepper)

    def _objective(self, file_name: str) -> Objective:
        examples = RowFile(self._run.data / file_name, self._recipe.rows_each)
        examples.hold_copy()
        crew = Crew(self._team, self.steward.attempt, self.check_requests)
        is_preference = self._recipe.method == "dpo"
        return Preference(examples, crew, self._recipe.dpo_beta) if is_preference else Objective(examples, crew)

    def _objective_state(self) -> Tensors:
        objectives = {"training": self._training, "held_out": self._held_out}
        return {f"{part}.{name}": value for part, each in objectives.items() for name, value in each.state().items()}

    def _load(self) -> Stepper:
        base, layout = self._run.record.base, self.steward.layout
        on_quantising = progress_reporter(self._report, self.check_requests, "Quantising")
        model = StreamedModel(base, self._recipe.quant, self._device, DTYPES[self._progress.compute], on_quantising)
        adapter = Adapter(model, self._recipe, base.name, self._device.place(layout.adapter_home))
        if self._start.checkpoint:
            restore(adapter, self._objective_state(), self._start.checkpoint)
        elif self._run.record.start_from:
            start_from(adapter, self._run.data)
        return Stepper(model, adapter, layout, self._start.work.batching, self.steward.watch)

    def _take_step(self, stepper: Stepper, step: int) -> float:
        """Returns the seconds that it took."""
        totals, norm = self._finite_gradients(stepper, step)
        scale, started = self._progress.loss_scale, time.monotonic()
        # A failure in here may leave some weights updated, so nothing catches it: the run restarts from a checkpoint.
        optimizer.update(
            stepper.adapter, step, self._schedule.learning_rate(step), self._recipe.weight_decay, norm, scale
        )
        self._progress.step = step
        self.steward.took_step()
        self._progress.steps_since_overflow += 1
        if self._progress.compute == "fp16" and self._progress.steps_since_overflow % _STEPS_BEFORE_SCALE_GROWS == 0:
            self._progress.loss_scale *= 2
        means, seconds = totals.means(), round(totals.seconds + time.monotonic() - started, 4)
        smoothed = self._progress.smoothed_loss or means["loss"]
        self._progress.smoothed_loss = smoothed + _SMOOTHING * (means["loss"] - smoothed)
        peak_bytes = system.peak_resident_bytes()
        self._report("step", step=step, **means, tokens=totals.num_tokens, seconds=seconds, peak_ram_bytes=peak_bytes)
        return seconds

    def _finite_gradients(self, stepper: Stepper, step: int) -> tuple[Totals, float]:
        """Leaves finite gradients in the adapter. Returns what was measured, and their norm."""
        examples, seed = self._schedule.examples(step), [self._recipe.seed, step] if self._recipe.dropout else None
        tries = 0
        while True:
            totals = Totals()
            self._training.add_to(totals, stepper, examples, dropout_seed=seed, scale=self._progress.loss_scale)
            loss, norm = totals.sums["loss"], self.steward.attempt(partial(optimizer.gradient_norm, stepper.adapter))
            if math.isfinite(loss) and math.isfinite(norm):
                return totals, norm
            if self._progress.compute == "fp16" and math.isfinite(loss) and self._progress.loss_scale > 1:
                self._progress.loss_scale, self._progress.steps_since_overflow = self._progress.loss_scale / 2, 0
                continue
            tries += 1
            self._after_non_finite("gradient" if math.isfinite(loss) else "loss", tries)

    def _after_non_finite(self, what: str, tries: int) -> None:
        self.brace()
        if self._progress.compute == "fp16":
            self.save_before_leaving()
            raise OverflowsFp16
        if tries == _NON_FINITE_TRIES:
            raise JobError(
                f"The {what} of step {self.step + 1} was not a finite number, {tries} times running. It never reached "
                f"the adapter, and step {self.saver.saved_step} is saved. Start a new run with a lower learning "
                "rate, or download the model again in case it is damaged."
            )
        text = f"The next step's {what} was not a finite number. The adapter is untouched, and the step is repeated."
        self._report("note", step=self.step, text=text)

    def _evaluate(self, stepper: Stepper) -> None:
        if self._progress.smoothed_loss is not None:
            self._progress.is_new_low("smoothed", self._progress.smoothed_loss)
        totals, numbers = Totals(), range(len(self._held_out.examples))
        if not numbers:
            return
        for first in numbers[::_HELD_OUT_ROWS_AT_ONCE]:
            self._held_out.add_to(totals, stepper, numbers[first : first + _HELD_OUT_ROWS_AT_ONCE])
        if math.isfinite(totals.sums["loss"]):
            self._report("evaluated", step=self.step, **totals.means(), seconds=totals.seconds)
            is_trained = self.step or self._run.record.start_from
            if is_trained and self._progress.is_new_low("held-out", totals.means()["loss"]):
                self.saver.save_milestone(self.step, is_marked=False)
        elif self._progress.compute == "fp16":
            self._after_non_finite("loss", 1)
        else:
            self._report("note", step=self.step, text="The held-out loss was not a finite number, and is left out.")

    def _stops_early(self) -> bool:
        """Every rank has the same losses, and so comes to the same answer."""
        kind = self._recipe.early_stop
        if kind not in self._progress.lowest:
            return False
        lowest = self._progress.lowest[kind]
        if stops := self._schedule.is_out_of_patience(self.step, lowest.step):
            self._report(
                "note",
                step=self.step,
                text=f"The {kind} loss has not fallen since step {lowest.step}, so the run ends.",
            )
        return stops

    def _offer_save(self) -> None:
        if self._recipe.keep_every and self.step % self._recipe.keep_every == 0:
            self.saver.save_milestone(self.step, is_marked=True)
        every, snapshot = self.steward.budget.save_every, self.steward.layout.snapshot
        self.saver.offer(self.step, every=every, interval_seconds=self.save_interval_seconds() or 0, snapshot=snapshot)

    def _hold_until(self, save: Callable[[int], bool]) -> None:
        if not save(self.step):
            text = "The run cannot write what it has learned. It holds on to it, and tries until it can."
            self._report("activity", state="waiting", text=text)
            while not save(self.step):
                time.sleep(_HOLD_RETRY_SECONDS)
                self.check_requests()

    def _live_state(self) -> State:
        assert self._stepper is not None
        return State.of(self._stepper.adapter, self._objective_state(), self._progress, self._start.extra_files)

    # What the steward asks of us.

    def arrange(self, layout: Layout) -> None:
        if self._stepper:
            self._stepper.arrange(layout)

    def save_now(self) -> None:
        self.saver.save_now(self.step)

    def brace(self) -> None:
        """After a fault: save now, and more often for a while."""
        self.save_now()
        self.saver.after_fault()

    def save_before_leaving(self) -> None:
        self._hold_until(self.saver.save_now)

    def check_requests(self) -> None:
        """Safe at any point outside the update, since a step changes nothing before it."""
        if self._must_end():
            self.saver.save_now(self.step)
            raise Interrupted
        if not self._team.leads:
            return
        if self._run.keep_request.exists():
            if self._stepper and self.step:
                self.saver.save_milestone(self.step, is_marked=True)
            self._run.keep_request.unlink(missing_ok=True)
        if self._run.stop_request.exists():
            if self.saver.save_now(self.step) or self._run.force_request.exists():
                raise Stopped
            self._run.stop_request.unlink(missing_ok=True)
        if self._run.pause_request.exists():
            if self.saver.save_now(self.step):
                raise Paused
            self._run.pause_request.unlink(missing_ok=True)

    def save_interval_seconds(self) -> float | None:
        """None if the user has fixed the interval in steps."""
        seconds = None if self.steward.budget.save_every else self.saver.interval_seconds(self.steward.headroom_bytes)
        if not math.isclose(seconds or 0, self._reported_interval, rel_tol=0.05):
            self._reported_interval = seconds or 0
            self._report("save_interval", seconds=seconds and round(seconds, 1))
        return seconds
