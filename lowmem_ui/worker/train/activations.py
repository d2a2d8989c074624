"""Keeps the layers' input activations for the backward pass: in VRAM, in RAM or in a file."""

import tempfile
from collections.abc import Callable
from typing import IO

import torch

from lowmem_ui import folders
from lowmem_ui.errors import JobError
from lowmem_ui.plan.layout import Home
from lowmem_ui.worker.device import Device
from lowmem_ui.worker.weights import files


class ActivationStore:
    """Holds the layer inputs of one wave of micro-batches. Its file has no name, so a kill leaves nothing behind."""

    def __init__(self, device: Device, home: Home) -> None:
        self._device, self._home = device, home
        self._file: IO[bytes] | None = None

    def put(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Store `tensor`, and return a function that fetches it back to the compute device."""
        device = self._device.torch_device
        if self._home != "disk":
            kept = tensor.to(self._device.place(self._home))
            return lambda: kept.to(device, non_blocking=True)
        shape, dtype, num_bytes = tensor.shape, tensor.dtype, tensor.numel() * tensor.element_size()
        try:
            file = self._opened()
            offset = file.seek(0, 2)
            file.write(files.raw_bytes(tensor))
            file.flush()
        except OSError as error:
            raise JobError(
                f"These rows are too long for the memory at hand, and their overflow cannot be written to "
                f"{folders.cache()} ({error.strerror}). The checkpoints are safe. Free some space there, and resume it."
            ) from None

        def fetch() -> torch.Tensor:
            buffer = torch.empty(num_bytes, dtype=torch.uint8)
            file.seek(offset)
            files.fill(file, buffer.numpy())
            return buffer.view(dtype).view(shape).to(device)

        return fetch

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _opened(self) -> IO[bytes]:
        if self._file is None:
            # Use the cache folder, since the system's temporary folder may be in RAM.
            folders.cache().mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folders.cache())  # noqa: SIM115 (`close` does)
        return self._file
