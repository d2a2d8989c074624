"""NVIDIA's cards, as NVML describes them."""

import functools
import os
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import pynvml

from lowmem_ui import jobs, system
from lowmem_ui.errors import JobError
from lowmem_ui.hardware.cuda_driver import LIST_CARDS, Card
from lowmem_ui.hardware.devices.kind import Compute, DeviceKind, DeviceReading
from lowmem_ui.hardware.libraries import torch_has_cuda
from lowmem_ui.hardware.readings import Memory

# Only these failures are remembered. Others can pass: a card may be busy, or fail once after the machine has slept.
_LASTING_FAILURE = re.compile(r"no kernel image|too old|is insufficient|ARCH_MISMATCH|unsupported toolchain")
# torch.cuda.is_bf16_supported() counts emulation, and so says yes on a T4.
_BF16_CAPABILITY = (8, 0)


class Cuda(DeviceKind):
    name = "cuda"
    context_bytes = 600_000_000

    def usable(self) -> list[DeviceReading]:
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
        if not torch_has_cuda() or chosen in ("", "-1"):
            return []
        cards = known = self._from_nvml()
        if chosen is not None:
            names = [name.strip() for name in chosen.split(",") if name.strip()]
            cards = [card for name in names for card in known if name == str(card.index) or card.uuid.startswith(name)]
        if not cards or len(known) != _ask("nvmlDeviceGetCount"):
            # NVML is missing in some containers, and gives no memory for some cards on which CUDA works.
            measured = {card.uuid: card for card in known}
            cards = [measured.get(card["uuid"]) or self._unmeasured(card) for card in _cards_of_cuda(chosen)]
        return [replace(card, index=index) for index, card in enumerate(cards)]

    def present(self, our_pids: Collection[int] = ()) -> list[DeviceReading]:
        return [*self._from_nvml(our_pids), *(card for card in self.usable() if not card.is_measured)]

    def memory_of(self, uuid: str) -> Memory | None:
        # Under Windows, CUDA's own figures leave out other programs.
        return next((card.memory for card in self._from_nvml() if card.uuid == uuid), None)

    def driver(self) -> dict[str, str]:
        return {"NVIDIA driver": _ask("nvmlSystemGetDriverVersion") or "none"}

    def why_unusable(self) -> str | None:
        return "this torch was built without CUDA" if not torch_has_cuda() and self._from_nvml() else None

    def unusable_warning(self, reason: str) -> str:
        return (
            f"This machine has an NVIDIA card that torch cannot use ({reason}), so the CPU does the work, far more "
            "slowly. Update the NVIDIA driver, delete the .venv folder and run `python app.py` to get a "
            "matching torch."
        )

    def is_lasting(self, failure: str) -> bool:
        return bool(_LASTING_FAILURE.search(failure))

    def likely_compute(self, device: DeviceReading) -> Compute:
        """Guess the quickest compute type. GTX cards get fp32, as they lack the tensor cores that make fp16 quick."""
        return "fp32" if "GTX" in device.name and not device.has_bf16 else super().likely_compute(device)

    def can_share_key_heads(self, compute: Compute, *, with_mask: bool = False) -> bool:
        """Return whether flash attention applies, since only it can share key heads.

        It needs a card with bf16 and no mask, and torch's Windows builds lack it.
        """
        return compute == "bf16" and not with_mask and not system.IS_WINDOWS

    def may_spill(self) -> bool:
        return system.has_windows_driver()

    def identify(self, backend: Any, device: DeviceReading) -> DeviceReading:
        """Take the card's UUID and bf16 support from torch.

        A worker started by another launcher may number the cards differently from NVML.
        """
        card = backend.get_device_properties(device.index)
        return replace(device, uuid=f"GPU-{card.uuid}", has_bf16=(card.major, card.minor) >= _BF16_CAPABILITY)

    def pin(self, backend: Any, address: int, num_bytes: int) -> Callable[[], object] | None:
        """Pin existing memory with cudaHostRegister, and return the function that unpins it.

        torch's own pinned allocator is avoided because it rounds up to a power of two and never gives memory back.
        """
        if not system.can_pin_memory():
            return None
        runtime = backend.cudart()
        if int(runtime.cudaHostRegister(address, num_bytes, 0)) != 0:
            raise RuntimeError("CUDA refused to pin memory.")
        return functools.partial(runtime.cudaHostUnregister, address)

    def _from_nvml(self, our_pids: Collection[int] = ()) -> list[DeviceReading]:
        """Read the cards from NVML. `ours_bytes` is 0 where the driver gives no per-process figures, as on Windows."""
        cards = []
        for index in range(_ask("nvmlDeviceGetCount") or 0):
            handle = _ask("nvmlDeviceGetHandleByIndex", index)
            if handle is None or (memory := _ask("nvmlDeviceGetMemoryInfo", handle)) is None:
                continue
            processes = (_ask("nvmlDeviceGetComputeRunningProcesses", handle) if our_pids else None) or []
            ours = sum(process.usedGpuMemory or 0 for process in processes if process.pid in our_pids)
            name, uuid = _ask("nvmlDeviceGetName", handle) or f"Card {index}", _ask("nvmlDeviceGetUUID", handle) or ""
            has_bf16 = tuple(_ask("nvmlDeviceGetCudaComputeCapability", handle) or ()) >= _BF16_CAPABILITY
            cards.append(DeviceReading(self, index, name, uuid, has_bf16, Memory(memory.total, memory.free, ours)))
        return cards

    def _unmeasured(self, card: Card) -> DeviceReading:
        memory = Memory(card["total_bytes"], card["total_bytes"], 0)
        return DeviceReading(self, 0, card["name"], card["uuid"], card["has_bf16"], memory, is_measured=False)


@functools.cache
def _cards_of_cuda(visible: str | None) -> list[Card]:
    """List the cards through CUDA's driver. `visible` only keys the cache: the job inherits CUDA_VISIBLE_DEVICES."""
    try:
        return list(LIST_CARDS.results(jobs.NoRequest()))
    except JobError:  # A driver that crashes here would crash a worker too.
        return []


@functools.cache
def _has_driver() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def _ask(query: str, *args: Any) -> Any:
    """Run one NVML query, and return None if it fails. Drivers differ in which queries they support."""
    try:
        return getattr(pynvml, query)(*args) if _has_driver() else None
    except pynvml.NVMLError:
        return None
