"""Which device each rank of a run computes on."""

from lowmem_ui.errors import InputError
from lowmem_ui.plan.readings import usable_cards
from lowmem_ui.plan.settings import Budget


def rank_devices(budget: Budget) -> list[str | None]:
    """cpu or cuda:N for each rank. None leaves the choice to the rank, and cards that are not here are left out."""
    num_cards = len(usable_cards()) if budget.vram != 0 else 0
    here = ["cpu", *(f"cuda:{index}" for index in range(num_cards))]
    names = here[1:] if budget.devices == "all" else (budget.devices or "").split(",")
    return [name for name in names if name in here] or [None]


def card_index(name: str) -> int:
    return int(name.removeprefix("cuda:"))


def require_devices(budget: Budget) -> None:
    if budget.devices in (None, "all") or budget.vram == 0:
        return
    present = rank_devices(budget)
    if missing := [name for name in (budget.devices or "").split(",") if name not in present]:
        raise InputError(f"There is no card {missing[0]} that torch can use. `lowmem doctor` lists the cards.")
