"""The gauge: how much RAM, VRAM and disk there is, how much of it is ours, and how much is free."""

import functools
import importlib.util
import os
import runpy
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from lowmem_ui import jobs, system
from lowmem_ui.drives import nearest_existing
from lowmem_ui.errors import JobError
from lowmem_ui.plan.commit_limit import free_commit_bytes
from lowmem_ui.words import in_words


@dataclass(frozen=True)
class Memory:
    total_bytes: int
    free_bytes: int
    ours_bytes: int
    free_commit_bytes: int | None = None  # Of RAM under Windows, whose commit limit can leave less than is free.

    @property
    def others_bytes(self) -> int:
        return max(self.total_bytes - self.free_bytes - self.ours_bytes, 0)


@dataclass(frozen=True)
class CardReading:
    name: str
    uuid: str
    has_bf16: bool
    memory: Memory
    is_measured: bool = True  # Or else only its size is known, and it is taken to be empty.


def read_ram(our_pids: Collection[int]) -> Memory:
    total, free = system.ram_total_and_free()
    return Memory(total, free, sum(map(system.resident_bytes, our_pids)), free_commit_bytes())


def commit_warning(ram: Memory, cards: Sequence[CardReading] = ()) -> str | None:
    free_vram = max((card.memory.free_bytes for card in cards), default=0)
    if ram.free_commit_bytes is None or ram.free_commit_bytes >= ram.free_bytes + free_vram:
        return None
    free = f"{in_words(ram.free_bytes)} of RAM" + f" and {in_words(free_vram)} of VRAM" * bool(free_vram)
    return (
        f"{free} are free, but Windows lets programs take only {in_words(ram.free_commit_bytes)} more in all, "
        "because its page file is small. Under Advanced system settings, Performance, Virtual memory, let it manage "
        "the page file, and keep some space free on that drive."
    )


def read_disk(path: Path) -> Memory:
    """The drive that holds `path`, or would hold it."""
    usage = shutil.disk_usage(nearest_existing(path))
    return Memory(usage.total, usage.free, 0)


def first_full_drive(writes: Sequence[tuple[Path, int]], work: str) -> str | None:
    """A sentence on a drive that lacks room for all that is to be written to it, each size with its folder."""
    drives = {folder: nearest_existing(folder).stat().st_dev for folder, _ in writes}
    for folder, size in writes:
        needed = sum(other_size for other, other_size in writes if drives[other] == drives[folder])
        if size and needed > (free := read_disk(folder).free_bytes):
            return f"The disk holding {folder} has {in_words(free)} free, and {work} needs {in_words(needed)} there."
    return None


def read_cards(our_pids: Collection[int] = ()) -> list[CardReading]:
    """Those that NVML describes. Ours is 0 where the driver withholds figures per process, as on Windows."""
    cards = []
    for index in range(_ask("nvmlDeviceGetCount") or 0):
        handle = _ask("nvmlDeviceGetHandleByIndex", index)
        if handle is None or (memory := _ask("nvmlDeviceGetMemoryInfo", handle)) is None:
            continue
        processes = (_ask("nvmlDeviceGetComputeRunningProcesses", handle) if our_pids else None) or []
        ours = sum(process.usedGpuMemory or 0 for process in processes if process.pid in our_pids)
        cards.append(
            CardReading(
                name=_ask("nvmlDeviceGetName", handle) or f"Card {index}",
                uuid=_ask("nvmlDeviceGetUUID", handle) or "",
                has_bf16=tuple(_ask("nvmlDeviceGetCudaComputeCapability", handle) or ()) >= (8, 0),
                memory=Memory(memory.total, memory.free, ours),
            )
        )
    return cards


def usable_cards() -> list[CardReading]:
    """The cards that torch sees, in its order. The plan and the worker both choose among these, and so agree."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not torch_has_cuda() or chosen in ("", "-1"):
        return []
    cards = known = read_cards()
    if chosen is not None:
        names = [name.strip() for name in chosen.split(",") if name.strip()]
        cards = [card for name in names for i, card in enumerate(known) if name == str(i) or card.uuid.startswith(name)]
    if cards and len(known) == _ask("nvmlDeviceGetCount"):
        return cards
    # NVML is missing in some containers, and gives no memory for some cards on which CUDA works.
    measured = {card.uuid: card for card in known}
    return [measured.get(card.uuid, card) for card in _cards_of_cuda(chosen)]


def unmeasured_cards() -> list[CardReading]:
    return [card for card in usable_cards() if not card.is_measured]


@functools.cache
def _cards_of_cuda(visible: str | None) -> list[CardReading]:
    """The job inherits CUDA_VISIBLE_DEVICES, so the answer is kept for each value of it."""
    try:
        found = list(jobs.messages("lowmem_ui.plan.cuda_driver", {}, title="Asking CUDA for its cards"))
    except JobError:  # A driver that crashes here would crash a worker too.
        return []
    sizes = [Memory(card["total_bytes"], card["total_bytes"], 0) for card in found]
    return [
        CardReading(card["name"], card["uuid"], card["has_bf16"], memory, is_measured=False)
        for card, memory in zip(found, sizes, strict=True)
    ]


def roomiest(cards: Sequence[CardReading]) -> CardReading:
    return max(cards, key=lambda card: card.memory.free_bytes)


def driver_version() -> str | None:
    version: str | None = _ask("nvmlSystemGetDriverVersion")
    return version


@functools.cache
def torch_has_cuda() -> bool:
    """Whether the installed build has CUDA, read from its version file so that torch is not loaded."""
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"])


def unusable_card_warning(reason: str) -> str:
    return (
        f"This machine has an NVIDIA card that torch cannot use ({reason}), so the CPU does the work, far more "
        "slowly. Update the NVIDIA driver, delete the .venv folder and run `python app.py` to get a matching torch."
    )


def unmeasured_card_warning(card: CardReading) -> str:
    return (
        f"The driver does not say how much of {card.name} is in use, so the gauge and the plan take it to be empty. "
        "A run measures it for itself."
    )


@functools.cache
def _has_driver() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def _ask(query: str, *args: Any) -> Any:
    """One NVML query, or None. Which ones a driver answers differs by system, so each may fail alone."""
    try:
        return getattr(pynvml, query)(*args) if _has_driver() else None
    except pynvml.NVMLError:
        return None
