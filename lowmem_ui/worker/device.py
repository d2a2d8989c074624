"""Everything that differs between the CPU and a CUDA card."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch

from lowmem_ui import system
from lowmem_ui.plan.devices import card_index
from lowmem_ui.plan.estimate import CUDA_CONTEXT_BYTES, Footprint
from lowmem_ui.plan.layout import Home, Pool
from lowmem_ui.plan.readings import Memory, read_cards, unusable_card_warning, visible_cards
from lowmem_ui.plan.settings import Budget, Compute

DTYPES: dict[Compute, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HOST = torch.device("cpu")
_LATER_KERNEL_BYTES = 120_000_000
_LEAST_QUICKER_VALUES = 2**14
_RAM_SIGNS = (
    "could not create a primitive",
    "DefaultCPUAllocator",
    "std::bad_alloc",
    "unable to mmap",
    "can't start new thread",
)
_VRAM_SIGNS = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


class Device:
    """The CPU, and the interface of every other device."""

    torch_device = HOST
    home: Pool = "ram"  # The home whose layers need no fetching.
    best_compute: Compute = "fp32"  # Most CPUs emulate 16-bit arithmetic, many times slower.
    shares_ram = False  # Whether other ranks on this machine use the same frozen weights.
    uuid = ""  # By which NVML knows a card.
    context_bytes = 0  # What the driver and its libraries hold on the device.
    _later_ram_bytes = 60_000_000  # Code and buffers that the libraries load during the first step.

    def __init__(self) -> None:
        self._resident_at_start = system.resident_bytes()

    def place(self, home: Home) -> torch.device:
        return self.torch_device if home == self.home else HOST

    def buffer(self, num_bytes: int, home: Home) -> torch.Tensor:
        """Uninitialised bytes for frozen weights."""
        if home == "vram":
            return torch.empty(num_bytes, dtype=torch.uint8, device=self.torch_device)
        return torch.frombuffer(system.own_mapping(max(num_bytes, 1)), dtype=torch.uint8)

    def mark(self) -> Any:
        """A point in the queue of arithmetic, for `copying` to wait for."""
        return None

    @contextlib.contextmanager
    def copying(self, after: Any) -> Iterator[None]:
        """Copies made inside run beside the arithmetic, and not before the mark `after`."""
        yield

    def memory(self) -> Memory | None:
        """A reading of the device's own memory, if it has any."""
        return None

    def runtime_footprint(self, planned: Footprint) -> Footprint:
        """What this process holds apart from the model. Other builds of torch can be far from what the plan assumes."""
        return Footprint(max(planned.ram_bytes, self._resident_at_start + self._later_ram_bytes), self.context_bytes)

    def cap(self, num_bytes: int) -> None:
        """Make allocations fail beyond this much of the device's own memory."""

    def give_back(self) -> None:
        """Return freed memory to the system."""
        gc.collect()
        system.trim_heap()


class Card(Device):
    home: Pool = "vram"
    _later_ram_bytes = 700_000_000

    def __init__(self, index: int = 0) -> None:
        self.torch_device = torch.device("cuda", index)
        self.uuid = f"GPU-{torch.cuda.get_device_properties(index).uuid}"
        before = self._from_driver()
        torch.cuda.set_device(index)
        # torch.cuda.is_bf16_supported() counts emulation, and so says yes on a T4.
        self.best_compute = "bf16" if torch.cuda.get_device_capability(index) >= (8, 0) else "fp16"
        self._copy_stream = torch.cuda.Stream(index)
        # Only a real product proves that this build of torch has kernels for the card.
        ones = torch.ones(8, 8, device=self.torch_device)
        (ones @ ones).sum().item()
        after = self._from_driver()
        measured = before.free_bytes - after.free_bytes - torch.cuda.memory_reserved(index) if before and after else 0
        # Another program may have moved in between, and kernels are loaded as they are first used.
        believable = 0 < measured < 3 * CUDA_CONTEXT_BYTES
        self.context_bytes = measured + _LATER_KERNEL_BYTES if believable else CUDA_CONTEXT_BYTES
        super().__init__()

    def buffer(self, num_bytes: int, home: Home) -> torch.Tensor:
        if home == "vram" or not system.can_pin_memory():
            return super().buffer(num_bytes, home)
        # torch's own pinned allocator rounds up to a power of two and never gives memory back.
        mapping = system.own_mapping(max(num_bytes, 1))
        buffer = torch.frombuffer(mapping, dtype=torch.uint8)
        runtime = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(buffer.data_ptr(), len(mapping), 0)) == 0:
            mapping.before_release = partial(runtime.cudaHostUnregister, buffer.data_ptr())
        else:
            with contextlib.suppress(RuntimeError):  # The next kernel reports the refusal; let it be this one.
                torch.zeros(1, device=self.torch_device)
        return buffer

    def mark(self) -> Any:
        return torch.cuda.current_stream(self.torch_device).record_event()

    @contextlib.contextmanager
    def copying(self, after: Any) -> Iterator[None]:
        torch.cuda.set_device(self.torch_device)  # Each thread starts on the first card, and would claim memory there.
        self._copy_stream.wait_event(after)
        with torch.cuda.stream(self._copy_stream):
            yield
        self._copy_stream.synchronize()

    def memory(self) -> Memory:
        # Under Windows, CUDA's own figures leave out other programs.
        card = self._from_driver()
        free, total = (card.free_bytes, card.total_bytes) if card else torch.cuda.mem_get_info(self.torch_device)
        return Memory(total, free, torch.cuda.memory_reserved(self.torch_device) + self.context_bytes)

    def cap(self, num_bytes: int) -> None:
        """Without this, Windows spills VRAM into RAM and crawls instead of raising an error."""
        total = torch.cuda.get_device_properties(self.torch_device).total_memory
        share = min(max(num_bytes - self.context_bytes, 0) / total, 1.0)
        torch.cuda.set_per_process_memory_fraction(share, self.torch_device)

    def give_back(self) -> None:
        super().give_back()
        torch.cuda.empty_cache()

    def _from_driver(self) -> Memory | None:
        return next((card.memory for card in read_cards() if card.uuid == self.uuid), None)


def has_quicker_product(left: torch.Tensor) -> bool:
    """torch multiplies with MKL, which leaves an AMD processor's AVX-512 unused. oneDNN is up to half quicker."""
    return left.is_cpu and left.dtype == torch.float32 and left.numel() >= _LEAST_QUICKER_VALUES and _suits_onednn()


def quicker_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right.T, None, "none", [], "")  # type: ignore[no-any-return]


@cache
def _suits_onednn() -> bool:
    has_operator = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return has_operator and torch.backends.cpu.get_cpu_capability() == "AVX512" and system.has_amd_processor()


def choose_device(budget: Budget, name: str | None = None) -> tuple[Device, str | None]:
    """The device to compute on and, if that is the CPU although there is a card, why."""
    if budget.vram == 0 or name == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Device(), None
    if not torch.cuda.is_available():
        return Device(), unusable_card_warning(f"torch {torch.__version__} finds no CUDA") if read_cards() else None
    cards = visible_cards()
    roomiest_first = sorted(range(len(cards)), key=lambda index: -cards[index].memory.free_bytes)
    for index in [card_index(name)] if name else roomiest_first or [0]:
        try:
            return Card(index), None
        except RuntimeError as error:  # This torch may lack kernels for an old card, and have them for the next.
            if lacking_memory(error):
                raise
            reason = str(error).splitlines()[0]
    return Device(), unusable_card_warning(reason)


def open_device(name: str, on_note: Callable[[str], None]) -> Device:
    """By its name, cpu or cuda:N. The CPU stands in for a card that will not start."""
    try:
        return Device() if name == "cpu" else Card(card_index(name))
    except (RuntimeError, AssertionError) as error:  # The second is how a build without CUDA says so.
        on_note(f"The card could not be used ({str(error).splitlines()[0]}), so the CPU did the work.")
        return Device()


def lacking_memory(error: BaseException) -> Pool | None:
    """Which memory ran out, if that is what `error` means. Only torch's CUDA allocator has a type for it."""
    text = str(error)
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and system.is_lack_of_ram(error)):
        return "ram"
    if isinstance(error, RuntimeError) and any(sign in text for sign in _RAM_SIGNS):
        return "ram"
    if isinstance(error, torch.OutOfMemoryError) or any(sign in text for sign in _VRAM_SIGNS):
        return "vram"
    return None
