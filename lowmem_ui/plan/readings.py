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

from lowmem_ui import system
from lowmem_ui.words import in_words


@dataclass(frozen=True)
class Memory:
    total_bytes: int
    free_bytes: int
    ours_bytes: int

    @property
    def others_bytes(self) -> int:
        return max(self.total_bytes - self.free_bytes - self.ours_bytes, 0)


@dataclass(frozen=True)
class CardReading:
    name: str
    uuid: str
    has_bf16: bool
    memory: Memory


def read_ram(our_pids: Collection[int]) -> Memory:
    total, free = system.ram_total_and_free()
    return Memory(total, free, sum(map(system.resident_bytes, our_pids)))


def read_disk(path: Path) -> Memory:
    """The drive that holds `path`, or would hold it."""
    usage = shutil.disk_usage(_nearest_existing(path))
    return Memory(usage.total, usage.free, 0)


def first_full_drive(writes: Sequence[tuple[Path, int]], work: str) -> str | None:
    """A sentence on a drive that lacks room for all that is to be written to it, each size with its folder."""
    drives = {folder: _nearest_existing(folder).stat().st_dev for folder, _ in writes}
    for folder, size in writes:
        needed = sum(other_size for other, other_size in writes if drives[other] == drives[folder])
        if size and needed > (free := read_disk(folder).free_bytes):
            return f"The disk holding {folder} has {in_words(free)} free, and {work} needs {in_words(needed)} there."
    return None


def _nearest_existing(path: Path) -> Path:
    return next((folder for folder in (path, *path.parents) if folder.exists()), path)


def read_cards(our_pids: Collection[int] = ()) -> list[CardReading]:
    """Every NVIDIA card, in NVML's order. Ours is 0 where the driver withholds figures per process, as on Windows."""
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


def visible_cards() -> list[CardReading]:
    """The cards that torch would see, in its order."""
    cards = read_cards()
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return cards
    names = [name.strip() for name in chosen.split(",") if name.strip()]
    return [card for name in names for i, card in enumerate(cards) if name == str(i) or card.uuid.startswith(name)]


def usable_cards() -> list[CardReading]:
    return visible_cards() if torch_has_cuda() else []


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
