"""The machine: its memory now, and whether it is set up to train."""

from typing import TypedDict

from lowmem_ui import folders, system
from lowmem_ui.plan import readings
from lowmem_ui.runs.doctor import Diagnosis, diagnose
from lowmem_ui.runs.status import live_statuses


class Meter(TypedDict):
    name: str
    total_bytes: int
    ours_bytes: int
    others_bytes: int
    free_bytes: int


class Gauge(TypedDict):
    cards: list[Meter]
    ram: Meter
    disk: Meter
    warning: str | None


def gauge() -> Gauge:
    """VRAM, RAM and disk. Ours is this process, its jobs and the workers of all live runs."""
    live = live_statuses()
    pids = {*system.own_family(), *filter(None, (status["worker_pid"] for status in live))}
    cards = readings.read_cards(pids)
    meters = [_meter(card.name, card.memory) for card in cards]
    if meters and not any(meter["ours_bytes"] for meter in meters):
        # Windows and WSL withhold figures per process, so the workers' own counts stand in.
        busiest = max(meters, key=lambda meter: meter["others_bytes"])
        busiest["ours_bytes"] = min(sum(status["vram_bytes"] for status in live), busiest["others_bytes"])
        busiest["others_bytes"] -= busiest["ours_bytes"]
    is_wasted = bool(cards) and not readings.torch_has_cuda()
    return {
        "cards": meters,
        "ram": _meter("RAM", readings.read_ram(pids)),
        "disk": _meter("Disk", readings.read_disk(folders.home())),
        "warning": readings.unusable_card_warning("this torch was built without CUDA") if is_wasted else None,
    }


def doctor() -> Diagnosis:
    """The machine, the libraries' versions and what is wrong with them. Tries torch for real, which takes seconds."""
    return diagnose()


def _meter(name: str, memory: readings.Memory) -> Meter:
    return {
        "name": name,
        "total_bytes": memory.total_bytes,
        "ours_bytes": memory.ours_bytes,
        "others_bytes": memory.others_bytes,
        "free_bytes": memory.free_bytes,
    }
