"""Notices that Windows has moved part of a run's VRAM into RAM, which raises no error and only makes steps crawl."""

from collections import defaultdict, deque
from statistics import median

from lowmem_ui.hardware.readings import Memory
from lowmem_ui.plan.layout import Layout

_SLOWDOWN = 3
_SLOW_STEPS_IN_A_ROW, _STEPS_TO_COMPARE = 2, 2
_CROWDED_BYTES = 1_600_000_000  # With more than this free, a slow step has another cause.
_DOUBT_BYTES = 700_000_000  # A margin of error, since the run's own VRAM use is partly an estimate.


class SpillWatch:
    def __init__(self) -> None:
        # Recent normal steps, as (seconds, seconds per token). They are kept for each layout, so that a run that
        # returns to a layout in which it spilled still knows its normal speed.
        self._usual: dict[Layout, deque[tuple[float, float]]] = defaultdict(lambda: deque(maxlen=20))
        self._num_slow = 0

    def has_spilled(self, layout: Layout, seconds: float, tokens: int, vram: Memory) -> bool:
        """Record a step, and return whether the run's VRAM seems to have spilled into RAM.

        It has if the run holds more than the card reports in use, or if steps have slowed sharply on a full card.
        """
        usual, is_slow = self._usual[layout], False
        if len(usual) >= _STEPS_TO_COMPARE:
            whole, a_token = map(median, zip(*usual, strict=True))
            is_slow = seconds > _SLOWDOWN * max(whole, a_token * tokens) and vram.free_bytes < _CROWDED_BYTES
        self._num_slow = (self._num_slow + 1) * is_slow
        if not is_slow:
            usual.append((seconds, seconds / max(tokens, 1)))
        is_partly_elsewhere = vram.ours_bytes - _DOUBT_BYTES > vram.total_bytes - vram.free_bytes
        return is_partly_elsewhere or self._num_slow >= _SLOW_STEPS_IN_A_ROW
