"""Stand-ins for NVIDIA cards, as NVML, CUDA's driver and torch.cuda each describe them. They compute nothing."""

import ctypes
import uuid
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import pynvml

from lowmem_ui.hardware import cuda_driver
from lowmem_ui.hardware.devices import cuda
from lowmem_ui.worker import device

GB = 10**9
UNSUPPORTED = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@dataclass
class StandIn:
    name: str = "Tesla T4"
    capability: tuple = (7, 5)
    total_bytes: int = 16 * GB
    free_bytes: int = 10 * GB
    fp16_slowness: float = 0.2  # The time of a product in fp16, over that in fp32.
    processes: object = ()
    in_nvml: str = "whole"  # Or "no memory", or "absent".
    failure: Exception | None = None  # What torch raises as it first uses the card.
    identity: uuid.UUID = field(default_factory=uuid.uuid4)


def install(monkeypatch):
    cards = []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(cuda, "torch_has_cuda", lambda: True)
    _install_nvml(cards, monkeypatch)
    _install_driver(cards, monkeypatch)
    _install_torch(cards, monkeypatch)
    return cards


def _answer(value):
    if isinstance(value, Exception):
        raise value
    return value


def _install_nvml(cards, monkeypatch):
    def known():
        return [card for card in cards if card.in_nvml != "absent"]

    def memory(card):
        return SimpleNamespace(total=card.total_bytes, free=card.free_bytes) if card.in_nvml == "whole" else UNSUPPORTED

    answers = {
        "nvmlSystemGetDriverVersion": lambda: "580.1",
        "nvmlDeviceGetCount": lambda: len(known()),
        "nvmlDeviceGetHandleByIndex": lambda index: known()[index],
        "nvmlDeviceGetMemoryInfo": lambda card: _answer(memory(card)),
        "nvmlDeviceGetName": lambda card: card.name,
        "nvmlDeviceGetUUID": lambda card: f"GPU-{card.identity}",
        "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
        "nvmlDeviceGetComputeRunningProcesses": lambda card: _answer(card.processes),
    }
    monkeypatch.setattr(cuda, "_has_driver", lambda: True)
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)


def _install_driver(cards, monkeypatch):
    """Real C function pointers, so that the arguments are passed as the real driver would be given them."""

    def function(*types, does):
        def succeed(*arguments):
            does(*arguments)
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *types)(succeed)

    def put(pointer, value):
        pointer[0] = value

    number, size, text = ctypes.POINTER(ctypes.c_int), ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p
    index = ctypes.c_int
    driver = SimpleNamespace(
        cuInit=lambda flags: 0 if cards else 100,
        cuDeviceGetCount=function(number, does=lambda out: put(out, len(cards))),
        cuDeviceGet=function(number, index, does=put),
        cuDeviceGetName=function(
            text, index, index, does=lambda out, _, i: ctypes.memmove(out, cards[i].name.encode(), len(cards[i].name))
        ),
        cuDeviceGetUuid_v2=function(text, index, does=lambda out, i: ctypes.memmove(out, cards[i].identity.bytes, 16)),
        cuDeviceGetAttribute=function(number, index, index, does=lambda out, _, i: put(out, cards[i].capability[0])),
        cuDeviceTotalMem_v2=function(size, index, does=lambda out, i: put(out, cards[i].total_bytes)),
    )
    answers = SimpleNamespace(results=lambda *_, **__: cuda_driver.describe_cards(driver))
    monkeypatch.setattr(cuda, "LIST_CARDS", answers)
    monkeypatch.setattr(cuda, "_cards_of_cuda", cuda._cards_of_cuda.__wrapped__)


def _install_torch(cards, monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def multiply(matrix, _):
        clock.now += cards[matrix.device.index].fp16_slowness if matrix.dtype == "fp16" else 1

    torch = mock.MagicMock(float16="fp16", float32="fp32", mm=multiply)
    torch.version.hip = None
    torch.device = lambda kind, index: SimpleNamespace(type=kind, index=index)
    torch.ones = lambda *_, **options: mock.MagicMock(**options)
    torch.get_device_module = lambda name: getattr(torch, name)
    torch.cuda.get_device_properties = lambda index: SimpleNamespace(
        uuid=cards[index].identity, major=cards[index].capability[0], minor=cards[index].capability[1]
    )
    torch.cuda.set_device = lambda index: _answer(cards[index].failure)
    torch.cuda.memory_reserved = lambda _: 0
    monkeypatch.setattr(device, "torch", torch)
    monkeypatch.setattr(device, "time", SimpleNamespace(perf_counter=lambda: clock.now))
