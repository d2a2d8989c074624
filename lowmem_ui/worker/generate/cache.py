"""The key-value cache. Each token has a slot of its own, which every row with the same beginning shares."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from lowmem_ui.plan.generation import KEPT_STATES

_Path = tuple[str | None, int, int]  # An adapter, the slot of the token before (or -1), and a token.


class Slots:
    """Says which slot holds which token. A slot that no row holds keeps its token until the room is needed."""

    def __init__(self, capacity: int) -> None:
        self._slots: dict[_Path, int] = {}
        self._paths: dict[int, _Path] = {}
        self._holders: list[int] = []
        # The slots that no row holds, next to be reused first. A token always comes before those that precede it.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._states: OrderedDict[int, Any] = OrderedDict()  # The recurrent layers' state after a few of the slots.
        self.capacity = capacity  # It may be raised at any time.

    @property
    def num_free(self) -> int:
        return self.capacity - len(self._holders) + len(self._idle)

    def known(self, adapter: str | None, held: list[int], tokens: Iterable[int]) -> list[int]:
        """Return the slots of as many of `tokens` as are already cached after the slots `held`."""
        found, last = [], held[-1] if held else -1
        for token in tokens:
            if (last := self._slots.get((adapter, last, token), -1)) < 0:
                break
            found.append(last)
        return found

    def extend(self, adapter: str | None, held: list[int], tokens: Iterable[int]) -> None:
        """Add a slot for each token to `held`. There must be that many free, unless the tokens are known."""
        for token in tokens:
            path = (adapter, held[-1] if held else -1, token)
            if (slot := self._slots.get(path)) is None:
                slot = self._slots[path] = self._vacated()
                self._paths[slot] = path
            self._idle.pop(slot, None)
            self._holders[slot] += 1
            held.append(slot)

    def release(self, slots: Sequence[int]) -> None:
        for slot in reversed(slots):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                self._idle[slot] = None

    def keep_state(self, slot: int, state: Any) -> None:
        self._states[slot] = state
        while len(self._states) > KEPT_STATES:
            self._states.popitem(last=False)

    def last_state(self, slots: list[int]) -> tuple[int, Any]:
        """Return how many of these slots lead up to the last state that is kept among them, and that state."""
        count = max((number for number, slot in enumerate(slots, 1) if slot in self._states), default=0)
        return count, self._states[slots[count - 1]] if count else None

    def _vacated(self) -> int:
        if len(self._holders) < self.capacity:
            self._holders.append(0)
            return len(self._holders) - 1
        slot, _ = self._idle.popitem(last=False)
        del self._slots[self._paths[slot]]
        self._states.pop(slot, None)
        return slot


class Cache:
    """The slots, and the keys and values in them."""

    def __init__(self, capacity: int, dtype: torch.dtype) -> None:
        self.slots, self._dtype = Slots(capacity), dtype
        self._tables: dict[Hashable, torch.Tensor] = {}

    @property
    def token_bytes(self) -> int:
        return sum(table[0].numel() * table.element_size() for table in self._tables.values())

    def written(self, name: Hashable, slots: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Store one layer's keys or values (1 x heads x tokens x size). Return all its slots x heads x size."""
        table = self._tables.get(name)
        if table is None or len(table) < self.slots.capacity:
            shape = (self.slots.capacity, states.shape[1], states.shape[3])
            grown = self._tables[name] = torch.empty(shape, dtype=self._dtype, device=states.device)
            if table is not None:
                grown[: len(table)] = table
            table = grown
        return table.index_copy_(0, slots, states[0].transpose(0, 1).to(self._dtype))
