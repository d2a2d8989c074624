"""Everything that differs between the CPU and a CUDA card."""

import contextlib
import gc
import re
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch

from lowmem_ui import system
from lowmem_ui.failures import lacking_memory
from lowmem_ui.plan.card_trials import CardTrial, keep_trial, quicker_type, read_trial
from lowmem_ui.plan.devices import card_index, card_preference
from lowmem_ui.plan.estimate import CUDA_CONTEXT_BYTES, Footprint
from lowmem_ui.plan.layout import Home, Pool
from lowmem_ui.plan.readings import Memory, read_cards, torch_has_cuda, unusable_card_warning, usable_cards
from lowmem_ui.plan.settings import Budget, Compute

DTYPES: dict[Compute, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HOST = torch.device("cpu")
_LATER_KERNEL_BYTES = 120_000_000
_LEAST_QUICKER_VALUES = 2**14
# A card may also be busy, or fail once after the machine has slept. That is not remembered against it.
_LASTING_PROBLEM = re.compile(r"no kernel image|too old|is insufficient|ARCH_MISMATCH|unsupported toolchain")
_TIMED_WIDTH, _TIMED_ROUNDS = 2048, 4


class Device:
    """The CPU, and the interface of every other device."""

    torch_device = HOST
    home: Pool = "ram"  # The home whose layers need no fetching.
    best_compute: Compute = "fp32"  # Most CPUs emulate 16-bit arithmetic, many times slower.
    shares_ram = False  # Whether other ranks on this machine use the same frozen weights.
    uuid = ""  # By which NVML knows a card.
    may_spill = False  # Whether its memory can be moved into RAM, with no error to say so.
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
        self.may_spill = system.has_windows_driver()
        self._copy_stream = torch.cuda.Stream(index)
        # Only a real product proves that this build of torch has kernels for the card.
        ones = torch.ones(8, 8, device=self.torch_device)
        (ones @ ones).sum().item()
        self.best_compute = self._quickest_type()
        keep_trial(self.uuid, CardTrial(compute=self.best_compute))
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

    def _quickest_type(self) -> Compute:
        """A GTX 1660 has a T4's capability and is several times slower in fp16 than in fp32, so only a timing tells.

        The answer is kept, so that a run does not change its type from one start to the next.
        """
        # torch.cuda.is_bf16_supported() counts emulation, and so says yes on a T4.
        if torch.cuda.get_device_capability(self.torch_device) >= (8, 0):
            return "bf16"
        if known := read_trial(self.uuid).compute:
            return known
        quickest = quicker_type(self._product_seconds(torch.float16), self._product_seconds(torch.float32))
        torch.cuda.empty_cache()
        return quickest

    def _product_seconds(self, dtype: torch.dtype) -> float:
        """The best of a few rounds, since the first loads the kernel and wakes the card."""
        matrix, times = torch.ones(_TIMED_WIDTH, _TIMED_WIDTH, dtype=dtype, device=self.torch_device), []
        for _ in range(_TIMED_ROUNDS):
            torch.cuda.synchronize(self.torch_device)
            started = time.perf_counter()
            torch.mm(matrix, matrix.T)
            torch.cuda.synchronize(self.torch_device)
            times.append(time.perf_counter() - started)
        return min(times)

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
    """The device to compute on and any warning, such as why that is the CPU although there is a card.

    `name` is a rank's own device. Without it the budget decides, among the same cards that the plan sees.
    """
    if budget.vram == 0 or "cpu" in (name or budget.devices or ""):
        return Device(), None
    if not torch_has_cuda():
        if torch.version.hip and torch.cuda.is_available():
            return Card(
                card_index(name) if name else 0
            ), "This AMD card is not tested, and the plan does not know of it."
        return Device(), unusable_card_warning("this torch was built without CUDA") if read_cards() else None
    cards, reason = usable_cards(), None
    for index in [card_index(name)] if name else card_preference(budget, cards):
        try:
            return Card(index), None
        except (RuntimeError, AssertionError) as error:  # This torch may lack kernels for one card, and not the next.
            if lacking_memory(error):
                raise
            reason = str(error).strip().partition("\n")[0]
            for card in cards[index : index + 1] if _LASTING_PROBLEM.search(reason) else []:
                keep_trial(card.uuid, CardTrial(problem=reason))
    return Device(), reason and unusable_card_warning(reason)


def open_device(name: str, on_note: Callable[[str], None]) -> Device:
    """By its name, cpu or cuda:N. The CPU stands in for a card that will not start."""
    try:
        return Device() if name == "cpu" else Card(card_index(name))
    except (RuntimeError, AssertionError) as error:  # The second is how a build without CUDA says so.
        on_note(f"The card could not be used ({str(error).splitlines()[0]}), so the CPU did the work.")
        return Device()
