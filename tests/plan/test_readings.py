"""The gauge, against stand-ins for drivers and containers."""

from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest

from lowmem_ui import api, system
from lowmem_ui.api import machine
from lowmem_ui.plan import forecast, readings
from lowmem_ui.plan.settings import Budget
from lowmem_ui.worker import device

GB = 10**9


@pytest.fixture
def driver(monkeypatch):
    """A T4 with 6 of its 16 GB in use. The test says what the driver tells about processes."""
    answers = {
        "nvmlDeviceGetCount": 1,
        "nvmlDeviceGetHandleByIndex": object(),
        "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=16 * GB, free=10 * GB),
        "nvmlDeviceGetName": "Tesla T4",
        "nvmlDeviceGetUUID": "GPU-1234",
        "nvmlDeviceGetCudaComputeCapability": (7, 5),
        "nvmlDeviceGetComputeRunningProcesses": [],
    }

    def answer(name):
        if isinstance(answers[name], Exception):
            raise answers[name]
        return answers[name]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(readings, "_has_driver", lambda: True)
    for name in answers:
        monkeypatch.setattr(pynvml, name, lambda *_, name=name: answer(name))
    return answers


@pytest.mark.parametrize(
    "processes",
    [
        [SimpleNamespace(pid=7, usedGpuMemory=4 * GB), SimpleNamespace(pid=8, usedGpuMemory=2 * GB)],  # Linux
        [SimpleNamespace(pid=7, usedGpuMemory=None)],  # Windows
        pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED),  # WSL
    ],
)
def test_our_vram_is_told_from_other_programs(processes, driver, monkeypatch):
    driver["nvmlDeviceGetComputeRunningProcesses"] = processes
    monkeypatch.setattr(machine, "live_statuses", lambda: [{"worker_pid": 7, "vram_bytes": 4 * GB}])
    (card,) = api.gauge()["cards"]
    assert (card["ours_bytes"], card["others_bytes"], card["free_bytes"]) == (4 * GB, 2 * GB, 10 * GB)


def test_a_t4_is_not_given_bf16(driver, monkeypatch):
    monkeypatch.setattr(readings, "torch_has_cuda", lambda: True)
    assert not forecast.this_machine(Budget()).has_bf16
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert forecast.this_machine(Budget()).vram is None


def test_the_worker_gives_a_t4_fp16_and_passes_over_a_card_that_torch_cannot_use(monkeypatch):
    def set_device(index):
        if index == 0:
            raise RuntimeError("no kernel image is available")

    cards = [readings.CardReading("", "", False, readings.Memory(24 * GB, free * GB, 0)) for free in (24, 8, 16)]
    torch = mock.MagicMock(OutOfMemoryError=MemoryError)
    torch.cuda.set_device, torch.cuda.get_device_capability.return_value = set_device, (7, 5)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in {"torch": torch, "read_cards": list, "visible_cards": lambda: cards}.items():
        monkeypatch.setattr(device, name, value)
    chosen, warning = device.choose_device(Budget())
    assert (chosen.home, chosen.best_compute, warning) == ("vram", "fp16", None)
    torch.device.assert_called_with("cuda", 2)


def test_a_card_that_torch_cannot_use_is_a_warning(driver, monkeypatch):
    monkeypatch.setattr(readings, "torch_has_cuda", lambda: False)
    assert "torch cannot use" in api.gauge()["warning"]


def test_the_gauge_works_without_a_driver(monkeypatch):
    monkeypatch.setattr(readings, "_has_driver", lambda: False)
    gauge = api.gauge()
    assert (gauge["cards"], gauge["warning"]) == ([], None)
    assert 0 < gauge["ram"]["ours_bytes"] < gauge["ram"]["total_bytes"]


@pytest.mark.parametrize(
    ("line", "top", "limit", "use", "stat", "unlimited"),
    [
        ("0::/box/job", "", "memory.max", "memory.current", "inactive_file 100\nactive_file 50", "max"),
        (
            "4:memory:/box/job",
            "memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file 150",
            2**62,
        ),
    ],
)
def test_ram_is_read_within_a_containers_limit(line, top, limit, use, stat, unlimited, tmp_path):
    for group, most in (("box", 1000), ("box/job", unlimited)):
        (tmp_path / top / group).mkdir(parents=True)
        for name, content in {limit: most, use: 600, "memory.stat": stat}.items():
            (tmp_path / top / group / name).write_text(f"{content}\n", encoding="ascii")
    (tmp_path / "membership").write_text(f"7:cpu:/\n{line}\n", encoding="ascii")
    assert system.ram_total_and_free(tmp_path, tmp_path / "membership") == (1000, 550)
