"""Which device each rank of a run computes on."""

from collections.abc import Iterable, Sequence

from lowmem_ui.errors import InputError
from lowmem_ui.plan.readings import CardReading, usable_cards
from lowmem_ui.plan.settings import Budget, Compute

_MOST_COMMON_FIRST: tuple[Compute, ...] = ("fp32", "fp16", "bf16")  # A device that has one has those before it.


def rank_devices(budget: Budget) -> list[str | None]:
    """cpu or cuda:N for each rank. None leaves the choice to the rank, and cards that are not here are left out."""
    num_cards = len(usable_cards()) if budget.vram != 0 else 0
    here = ["cpu", *(f"cuda:{index}" for index in range(num_cards))]
    names = here[1:] if budget.devices == "all" else (budget.devices or "").split(",")
    return [name for name in names if name in here] or [None]


def card_preference(budget: Budget, cards: Sequence[CardReading]) -> list[int]:
    """The cards that a single process may take, the emptiest first. With none, it computes on the CPU."""
    names = (budget.devices or "").split(",")
    if budget.vram == 0 or "cpu" in names:
        return []
    named = [index for index in range(len(cards)) if f"cuda:{index}" in names]
    return sorted(named or range(len(cards)), key=lambda index: -cards[index].memory.free_bytes)


def common_compute(each_devices_best: Iterable[Compute]) -> Compute:
    return min(each_devices_best, key=_MOST_COMMON_FIRST.index)


def card_index(name: str) -> int:
    return int(name.removeprefix("cuda:"))


def require_devices(budget: Budget) -> None:
    if budget.devices in (None, "all") or budget.vram == 0:
        return
    present = rank_devices(budget)
    if missing := [name for name in (budget.devices or "").split(",") if name not in present]:
        raise InputError(f"There is no card {missing[0]} that torch can use. `lowmem doctor` lists the cards.")
