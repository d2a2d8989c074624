"""Decides when a live run changes layout: at once if memory shrinks, but only after a steady spell if it grows.

Nothing here reads the clock or measures memory, so any sequence of readings can be replayed through it.
"""

import math
from dataclasses import dataclass

from lowmem_ui.plan.estimate import Footprint, Workload, peak
from lowmem_ui.plan.layout import Layout, Pool
from lowmem_ui.plan.split import layout_for, leanest, steady, within_budget
from lowmem_ui.settings.schema import Budget
from lowmem_ui.words import counted, in_words, split_in_words

_NAMES = {"vram": "VRAM", "ram": "RAM", "disk": "disk"}
_FIRST_HOLD_SECONDS, _LONGEST_HOLD_SECONDS = 10, 600
_FIRST_CEILING_SECONDS = 60
# After the first, second and third failure in a row, a run keeps this share of what it used above the leanest layout.
_BACK_OFFS = (0.7, 0.4, 0.0)


@dataclass(frozen=True)
class Move:
    """A decision to change the layout, with the reason to show the user."""

    layout: Layout | None  # None: nothing fits, so the run must wait.
    reason: str
    is_forced: bool  # Memory was taken from the run, so worse may follow.


class Steering:
    """Follows a live run's memory readings and allocation failures, and decides when to change its layout."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.layout: Layout | None = None
        self._budget: Budget | None = None
        self._room = Footprint(0)  # The memory that was available when the layout was chosen.
        self._wanted = Footprint(0)  # The highest peak of any layout chosen under this budget.
        self._roomier_since: float | None = None
        self._grew_at: float | None = None
        self._hold_seconds: float = _FIRST_HOLD_SECONDS
        self._ceilings: dict[Pool, int] = {}  # Limits set after running out of memory, whatever the readings said.
        self._ceilings_end: float | None = None
        self._ceiling_seconds: float = _FIRST_CEILING_SECONDS
        self._ran_out_of: Pool | None = None

    def fits(self, room: Footprint, budget: Budget) -> bool:
        return self.layout is not None and peak(self.workload, self.layout).fits(within_budget(room, budget))

    def headroom_bytes(self, room: Footprint) -> int:
        """Return the available memory less the run's highest peak, in the tighter pool. It can be negative."""
        return min(room.of(pool) - self._wanted.of(pool) for pool in self.workload.pools)

    def observe(self, now: float, room: Footprint) -> None:
        """Record a reading of available memory. A dip, even between two decisions, restarts the wait before growing."""
        step = max(self.workload.facts.layer_bytes, 0.05 * self._room.of(self.workload.device_home))
        if room.ram_bytes < self._room.ram_bytes + step and room.vram_bytes < self._room.vram_bytes + step:
            self._roomier_since = None
        elif self._roomier_since is None:
            self._roomier_since = now

    def ran_out(self, pool: Pool, failures_in_a_row: int) -> bool:
        """Lower the limit on `pool` for a while after a failed allocation. Return False if no layout is leaner."""
        used = peak(self.workload, self.layout).of(pool) if self.layout else 0
        self._ceilings_end = None
        return self._aim_below(used, pool, failures_in_a_row)

    def was_killed(self, used_bytes: int, pool: Pool = "ram") -> None:
        """Lower the limit on `pool` after a worker was killed, and keep it until memory is seen to come free.

        It does not expire with time, because trying a larger layout again would get another worker killed.
        """
        self._aim_below(used_bytes, pool, 1)
        self._ceilings_end, self._ran_out_of = math.inf, None  # The supervisor has already said why.

    def took_step(self, now: float) -> None:
        """Record a successful step. A lowered limit starts to expire only once a step has worked under it."""
        if self._ceilings_end is None:
            self._ceilings_end = now + self._ceiling_seconds

    def _aim_below(self, used_bytes: int, pool: Pool, failures_in_a_row: int) -> bool:
        least = self._least_bytes(pool)
        kept = _BACK_OFFS[min(failures_in_a_row, len(_BACK_OFFS)) - 1]
        self._ceilings[pool], self._ran_out_of = least + max(round((used_bytes - least) * kept), 0), pool
        return used_bytes > least

    def can_shrink(self, pool: Pool) -> bool:
        return self.layout is not None and peak(self.workload, self.layout).of(pool) > self._least_bytes(pool)

    def _least_bytes(self, pool: Pool) -> int:
        limits = within_budget(steady(self._room), self._budget) if self._budget else None
        return peak(self.workload, leanest(self.workload, pool, limits)).of(pool)

    def decide(self, now: float, room: Footprint, budget: Budget) -> Move | None:
        """Return the layout change to make now, or None. `room` is the memory that other programs leave."""
        self.observe(now, room)
        reason, is_forced = self._reason_to_move(now, room, budget)
        if reason is None:
            return None
        if not _same_limits(budget, self._budget):
            self._wanted = Footprint(0)
        limits = within_budget(room, budget)
        capped: dict[str, int] = {pool: min(ceiling, limits.of(pool)) for pool, ceiling in self._ceilings.items()}
        layout = layout_for(self.workload, room, budget.model_copy(update=capped))
        if layout is None and capped:  # The other kind of memory is too small to allow so low a limit.
            lowest = leanest(self.workload, list(self._ceilings)[-1], within_budget(steady(room), budget))
            layout = lowest if peak(self.workload, lowest).fits(limits) else None
        is_new = layout != self.layout or self._budget is None
        self.layout, self._budget, self._room, self._roomier_since, self._ran_out_of = layout, budget, room, None, None
        if layout:
            needs = peak(self.workload, layout)
            self._wanted = Footprint(*(max(needs.of(pool), self._wanted.of(pool)) for pool in ("ram", "vram")))
        return Move(layout, reason, is_forced) if is_new else None

    def _reason_to_move(self, now: float, room: Footprint, budget: Budget) -> tuple[str | None, bool]:
        if self._ran_out_of:
            return f"The run was short of {self._ran_out_of.upper()}, and nothing was lost.", True
        if self._budget is None:
            return "", False
        if not _same_limits(budget, self._budget):
            self._ceilings = {}
            return f"The budget is now {_limits_in_words(budget)}.", False
        if self.layout is not None and not self.fits(room, budget):
            if self._grew_at is not None and now - self._grew_at < 10 * self._hold_seconds:
                self._hold_seconds = min(2 * self._hold_seconds, _LONGEST_HOLD_SECONDS)
            self._grew_at = None
            pool: Pool = "vram" if peak(self.workload, self.layout).vram_bytes > room.vram_bytes else "ram"
            return f"Another program took {in_words(self._room.of(pool) - room.of(pool))} of {pool.upper()}.", True
        if self._ceilings and self._ceilings_end is not None and now >= self._ceilings_end:
            self._ceilings, self._ceiling_seconds = {}, 2 * self._ceiling_seconds
            return "Memory has not run short for a while.", False
        is_calm = self._roomier_since is not None and now - self._roomier_since >= self._hold_seconds
        if is_calm or (self.layout is None and layout_for(self.workload, room, budget)):
            self._grew_at, self._ceilings = now, {}
            pool = "vram" if room.vram_bytes - self._room.vram_bytes > room.ram_bytes - self._room.ram_bytes else "ram"
            return f"{in_words(room.of(pool) - self._room.of(pool))} of {pool.upper()} came free.", False
        return None, False


def describe_move(old: Layout | None, new: Layout) -> str:
    """Describe a layout change for the user, such as "Moved 6 layers to RAM"."""
    if old is None:
        return split_in_words(new.split())
    targets = [after for before, after in zip(old.homes, new.homes, strict=True) if before != after]
    if targets:
        return "Moved " + " and ".join(
            f"{counted(targets.count(to), 'layer')} to {_NAMES[to]}" for to in dict.fromkeys(targets)
        )
    if new.batch:
        return f"Now answering up to {counted(new.batch.rows, 'prompt')} at a time"
    if new.kept_layers != old.kept_layers:
        return f"Now recomputing {counted(len(new.homes) - new.kept_layers, 'layer')} on the way back"
    return f"Now taking up to {counted(new.wave_tokens, 'token')} through the layers at a time"


def _same_limits(budget: Budget, other: Budget | None) -> bool:
    return other is not None and (budget.ram, budget.vram, budget.keep_free) == (other.ram, other.vram, other.keep_free)


def _limits_in_words(budget: Budget) -> str:
    limits = {"of RAM": budget.ram, "of VRAM": budget.vram, "of RAM left free": budget.keep_free}
    return ", ".join(f"{in_words(size)} {what}" for what, size in limits.items() if size) or "what is free"
