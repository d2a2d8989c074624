"""The gauge, against stand-ins for drivers and containers."""

from types import SimpleNamespace

import pynvml
import pytest

from lowmem_ui import api, system
from lowmem_ui.api import machine
from lowmem_ui.hardware.devices import cuda
from tests.support.nvidia import StandIn

GB = 10**9


@pytest.mark.parametrize(
    "processes",
    [
        [SimpleNamespace(pid=7, usedGpuMemory=4 * GB), SimpleNamespace(pid=8, usedGpuMemory=2 * GB)],  # Linux
        [SimpleNamespace(pid=7, usedGpuMemory=None)],  # Windows
        pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED),  # WSL
    ],
)
def test_our_vram_is_told_from_other_programs(processes, cards, monkeypatch):
    cards.append(StandIn(processes=processes))
    monkeypatch.setattr(machine, "live_statuses", lambda: [{"worker_pid": 7, "vram_bytes": 4 * GB}])
    (card,) = api.gauge()["cards"]
    assert (card["ours_bytes"], card["others_bytes"], card["free_bytes"]) == (4 * GB, 2 * GB, 10 * GB)


def test_a_card_that_torch_cannot_use_is_a_warning(cards, monkeypatch):
    cards.append(StandIn())
    monkeypatch.setattr(cuda, "torch_has_cuda", lambda: False)
    assert "torch cannot use" in api.gauge()["warning"]


def test_the_gauge_works_without_a_driver(monkeypatch):
    monkeypatch.setattr(cuda, "_has_driver", lambda: False)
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
