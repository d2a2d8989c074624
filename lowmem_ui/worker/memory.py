"""Reads the gauge for a live run, carries out the steering's moves, and repeats work that ran out of memory."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, TypeVar

from lowmem_ui import system
from lowmem_ui.failures import lacking_memory
from lowmem_ui.hardware.devices import usable_accelerators
from lowmem_ui.hardware.readings import read_ram
from lowmem_ui.plan.estimate import Footprint, Workload, peak
from lowmem_ui.plan.forecast import shortage
from lowmem_ui.plan.layout import Layout, Pool
from lowmem_ui.plan.spilling import SpillWatch
from lowmem_ui.plan.split import leanest, room_on_machine, steady, within_budget
from lowmem_ui.plan.steering import Move, Steering, describe_move
from lowmem_ui.protocol import Notice
from lowmem_ui.runs.events import ActivityChanged, LayoutChosen, MemoryRead, Report
from lowmem_ui.runs.folder import RunFolder
from lowmem_ui.settings.schema import Budget
from lowmem_ui.words import duration_in_words
from lowmem_ui.worker.device import Device

WAITS_FOR_ROOM = " The run waits, and goes on by itself when there is room."

_READING_SECONDS = 0.5
_POLL_SECONDS = 0.5
_TRIM_SHARE = 0.85
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2, 60
_T = TypeVar("_T")


class NeedsFreshProcess(Exception):
    """Even the leanest layout ran out of RAM. A heap with holes can be the cause, and only a new process has none."""


class ChangesDevice(Exception):
    """The budget calls for other devices, and only a new process gives up all of a card's memory."""


class _LayoutOutgrown(Exception):
    pass


class _Saver(Protocol):
    """What a kind of run does to keep its work safe. `train/saver.py` describes each of these."""

    @property
    def step(self) -> int: ...
    def save_now(self) -> bool: ...
    def save_after_fault(self) -> None: ...
    def interval_seconds(self, budget: Budget, headroom_bytes: int) -> float: ...


class _Requests(Protocol):
    def check(self) -> None: ...
    def save_before_leaving(self) -> None: ...


class MemoryController:
    def __init__(
        self, run: RunFolder, device: Device, workload: Workload, report: Report, saver: _Saver, requests: _Requests
    ) -> None:
        self._run, self._device, self._report, self._saver, self._requests = run, device, report, saver, requests
        self.on_layout: Callable[[Layout], None] = lambda layout: None  # Moves the model, once there is one.
        self._steering, self._spills = Steering(workload), SpillWatch()
        self._arranged: Layout | None = None  # None also when arranging failed halfway.
        self._announced: Layout | None = None
        self._is_waiting = self._is_outgrown = False
        self._trim_above_bytes = math.inf
        self.may_ask_for_fresh_process = True
        self.had_no_vram = False
        self.budget = Budget()
        self._started_at, self._reported_at = time.monotonic(), -math.inf
        self._read_gauge()
        self.devices = self.budget.devices  # Those that the ranks were started for.

    @property
    def layout(self) -> Layout:
        assert self._steering.layout is not None
        return self._steering.layout

    @property
    def headroom_bytes(self) -> int:
        return self._steering.headroom_bytes(self._room)

    @property
    def spare_bytes(self) -> int:
        """What the budget allows on the device beyond the layout's peak."""
        workload = self._steering.workload
        allowed = within_budget(steady(self._room), self.budget).of(workload.device_home)
        return max(allowed - peak(workload, self.layout).of(workload.device_home), 0)

    def start_leaner_than(self, failed_bytes: int, pool: Pool) -> None:
        self._steering.was_killed(failed_bytes, pool)

    def took_step(self, seconds: float, tokens: int) -> None:
        self._steering.took_step(time.monotonic())
        vram = self._device.memory() if self._device.kind.may_spill() else None
        has_spilled = vram and self._spills.has_spilled(self.layout, seconds, tokens, vram)
        if has_spilled and self._steering.can_shrink("vram"):
            self._note("Windows seems to have moved part of the run's VRAM into RAM, which makes it crawl.")
            self._steering.ran_out("vram", 1)
            self._arranged = None
            self._device.give_back()

    def attempt(self, action: Callable[[], _T]) -> _T:
        """Do `action` in a layout that fits, as often as it takes. It must be safe to abandon and to repeat."""
        failures = 0
        while True:
            try:
                self._settle()
                result = action()
            except _LayoutOutgrown:
                self._is_outgrown = True
                continue
            except Exception as error:
                if (pool := lacking_memory(error)) is None:
                    raise
            else:
                self._stop_waiting()
                return result
            # Out here the traceback is gone, and with it the tensors that it held.
            failures += 1
            self._recover(self._device.home if pool == "vram" else pool, failures)

    def watch(self) -> None:
        """For use inside an action: abandons it if its layout no longer fits."""
        if system.resident_bytes() > self._trim_above_bytes:
            system.trim_heap()
        if time.monotonic() - self._read_at >= _READING_SECONDS:
            self._requests.check()
            self._read_gauge()
            self._steering.observe(self._read_at, self._room)
            if not self._steering.fits(self._room, self.budget):
                raise _LayoutOutgrown

    def _read_gauge(self) -> None:
        self.budget = self._run.read_budget(self.budget)  # The last one holds while the run's drive is away.
        ram, vram = read_ram([os.getpid()]), self._device.memory()
        if (num_ranks := self._steering.workload.num_ranks) > 1:  # The others are taken to hold as much as this one.
            ram = replace(ram, ours_bytes=num_ranks * system.private_resident_bytes())
        self._room: Footprint = room_on_machine(self.budget, ram, vram)
        self._read_at = time.monotonic()
        # Often at first, and later as rarely as a chart of the whole run needs.
        if self._read_at - self._reported_at >= min(1 + (self._read_at - self._started_at) / 200, 30):
            self._reported_at = self._read_at
            self._report(MemoryRead(ram_bytes=ram.ours_bytes, vram_bytes=vram.ours_bytes if vram else 0))

    def _settle(self) -> None:
        move = self._decide()
        if self._steering.layout is None:
            move = self._wait_for_room(move)
        if move and move.is_forced:  # A kill may follow.
            self._saver.save_now()
        if self._arranged != self.layout:
            self._arrange(self.layout)
        self._device.cap(within_budget(self._room, self.budget).vram_bytes)

    def _decide(self) -> Move | None:
        self._requests.check()
        if not self._is_outgrown:  # Act on the reading that cost a step, or a passing dip could cost one after another.
            self._read_gauge()
        self._is_outgrown = False
        if target := self._other_device():
            self._requests.save_before_leaving()
            raise ChangesDevice(f"The run goes on on {target}.")
        move = self._steering.decide(self._read_at, self._room, self.budget)
        if move and move.layout:
            self._announce(move.reason, move.layout)
        return move

    def _other_device(self) -> str | None:
        """Where the budget now wants the run, in words, if that is not where it is."""
        if self.budget.vram == 0 and not self._device.kind.is_cpu:
            return "the CPU, since the budget allows no VRAM"
        if self.budget.devices != self.devices:
            return self.budget.devices or "one device"
        if self.had_no_vram and self.budget.vram != 0 and "cpu" not in (self.devices or "") and usable_accelerators():
            return "the card, since the budget now allows VRAM"
        return None

    def _arrange(self, layout: Layout) -> None:
        self._arranged = None
        needs = peak(self._steering.workload, layout)
        self._device.cap(max(self._room.vram_bytes, needs.vram_bytes))
        self.on_layout(layout)
        # Small tensors leave holes in the heap, which no plan can count. Closing them costs time, so it waits for need.
        share = 0.97 if layout.is_roomy else _TRIM_SHARE
        self._trim_above_bytes = share * needs.ram_bytes if self._device.kind.is_cpu else math.inf
        self._arranged = layout

    def _announce(self, reason: str, layout: Layout) -> None:
        needs = peak(self._steering.workload, layout)
        self._report(LayoutChosen(layers=layout.split(), ram_bytes=needs.ram_bytes, vram_bytes=needs.vram_bytes))
        seconds = self._saver.interval_seconds(self.budget, self.headroom_bytes)
        saving = f"; saving every {duration_in_words(seconds)}" if seconds else ""
        self._note(f"{reason} {describe_move(self._announced, layout)}{saving}.".lstrip())
        self._announced = layout

    def _wait_for_room(self, move: Move | None) -> Move | None:
        workload = self._steering.workload
        self._start_waiting(f"{move.reason if move else ''} {shortage(workload, self._room, self.budget)}".lstrip())
        self._arrange(leanest(workload, workload.device_home))
        self._report(
            LayoutChosen(layers={"vram": 0, "ram": 0, "disk": workload.facts.num_layers}, ram_bytes=0, vram_bytes=0)
        )
        self._announced = None
        while self._steering.layout is None:
            time.sleep(_POLL_SECONDS)
            move = self._decide()
        self._stop_waiting()
        return move

    def _recover(self, pool: Pool, failures: int) -> None:
        self._arranged = None
        self._device.give_back()
        self._saver.save_after_fault()
        if self._steering.ran_out(pool, failures) or failures == 1:
            text = f"Ran out of {pool.upper()}. The work is repeated with less memory, to the same result."
            self._report(Notice(text, self._saver.step, lacked_memory=True))
            return
        if pool == "ram" and self.may_ask_for_fresh_process:
            self._requests.save_before_leaving()
            raise NeedsFreshProcess
        self._start_waiting(f"Even the leanest settings ran out of {pool.upper()}. Close other programs.")
        resume_at = time.monotonic() + min(_FIRST_PAUSE_SECONDS * 2 ** max(failures - 4, 0), _LONGEST_PAUSE_SECONDS)
        while time.monotonic() < resume_at:
            time.sleep(_POLL_SECONDS)
            self._requests.check()

    def _start_waiting(self, reason: str) -> None:
        self._saver.save_after_fault()
        if not self._is_waiting:
            self._note(reason + WAITS_FOR_ROOM)
            self._report(ActivityChanged("waiting", reason + WAITS_FOR_ROOM))
        self._is_waiting = True

    def _stop_waiting(self) -> None:
        if self._is_waiting:
            self._report(ActivityChanged("running", "Training"))
        self._is_waiting = False

    def _note(self, text: str) -> None:
        self._report(Notice(text, self._saver.step))
