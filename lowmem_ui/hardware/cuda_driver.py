"""The job that asks CUDA's own driver for its cards, where NVML does not describe them.

It is a process of its own because starting the driver costs RAM and fixes which cards a process sees. It opens no
context on a card, so it takes no VRAM and cannot tell how much is free.
"""

import ctypes
import uuid
from collections.abc import Iterator
from typing import Any, TypedDict

from lowmem_ui import jobs, system
from lowmem_ui.protocol import Result

_MAJOR_CAPABILITY = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR


class Card(TypedDict):
    name: str
    uuid: str
    has_bf16: bool
    total_bytes: int


LIST_CARDS: jobs.Job[jobs.NoRequest, Card] = jobs.Job(
    "lowmem_ui.hardware.cuda_driver", "Asking CUDA for its cards", jobs.NoRequest
)


def describe_cards(driver: Any) -> Iterator[Card]:
    """Yield the driver's cards in torch's order. Each driver call returns 0 if it succeeds."""
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return
    for index in range(count.value):
        device, major, total = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
        name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        if (
            driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDeviceGetName(name, len(name), device)
            or driver.cuDeviceGetUuid_v2(identity, device)
            or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR_CAPABILITY, device)
            or driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
        ):
            return
        yield {
            "name": name.value.decode(errors="replace"),
            "uuid": f"GPU-{uuid.UUID(bytes=identity.raw)}",
            "has_bf16": major.value >= 8,
            "total_bytes": total.value,
        }


def _job(request: jobs.NoRequest, send: jobs.Send[Card]) -> None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if system.IS_WINDOWS else "libcuda.so.1")
    except OSError:
        return
    for card in describe_cards(driver):
        send(Result(card))


if __name__ == "__main__":
    jobs.serve(LIST_CARDS.handler(_job))
