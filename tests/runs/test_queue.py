"""Runs take turns, in real processes and with nothing watching them."""

import contextlib

import psutil
import pytest

from lowmem_ui import api, system
from lowmem_ui.hardware.devices.cuda import Cuda
from lowmem_ui.hardware.devices.kind import DeviceReading
from lowmem_ui.hardware.readings import Memory
from lowmem_ui.runs import queue
from tests.support.commands import wait_until
from tests.support.faults import damage


def is_queued_behind(run):
    return lambda status: status["state"] == "queued" and f"{run.path.name} has ended" in status["activity"]


@pytest.mark.slow
def test_each_run_starts_by_itself_when_the_one_ahead_is_killed_fails_or_finishes(new_run, fresh_processes):
    killed, failing, finishing, last = new_run(max_steps=10**5), new_run(), new_run(), new_run()
    damage(failing.data, "training.tokens", "flip")
    for run in (killed, failing, finishing, last):
        api.resume(run.path)
    worker = psutil.Process(wait_until(killed.path, lambda status: status["step"])["worker_pid"])
    assert is_queued_behind(finishing)(api.status(last.path))
    for process in (worker.parent(), worker):
        process.kill()
    wait_until(finishing.path, lambda status: status["worker_pid"])
    assert is_queued_behind(finishing)(api.status(last.path))
    assert api.wait(last.path)["state"] == "finished"
    assert [api.status(run.path)["state"] for run in (killed, failing, finishing)] == [
        "interrupted",
        "failed",
        "finished",
    ]


@pytest.mark.slow
def test_a_paused_run_gives_up_its_turn_and_a_queued_one_can_be_stopped(new_run):
    first, second = new_run(max_steps=10**5), new_run(max_steps=10**5)
    api.resume(first.path), api.resume(second.path)
    wait_until(second.path, is_queued_behind(first))
    step = wait_until(first.path, lambda status: status["step"])["step"]
    assert int(api.keep(first.path)[-6:]) >= step
    api.pause(first.path)
    wait_until(second.path, lambda status: status["worker_pid"])
    api.resume(first.path)
    wait_until(first.path, is_queued_behind(second))
    assert api.stop(first.path)["state"] == "stopped"


@pytest.mark.parametrize(
    ("ahead", "own", "waits"),
    [
        ([{"devices": "0"}], {"devices": "1"}, False),
        ([{"devices": "0"}], {}, False),
        ([{"devices": "0"}], {"devices": "all"}, True),
        ([{"devices": "0"}, {"devices": "1"}], {}, True),
        ([{}], {"devices": "1"}, True),  # Until the one ahead has chosen its card.
        ([{"devices": "all"}], {"vram": 0}, False),
        ([{"vram": 0}], {"vram": 0}, True),
    ],
)
def test_a_run_waits_only_for_a_device_that_it_needs(ahead, own, waits, new_run, monkeypatch):
    cards = [DeviceReading(Cuda(), index, "card", uuid, True, Memory(1, 1, 0)) for index, uuid in enumerate("ab")]
    for module in ("lowmem_ui.runs.queue", "lowmem_ui.plan.devices"):
        monkeypatch.setattr(f"{module}.usable_accelerators", lambda: cards)
    with contextlib.ExitStack() as locks:
        for run in map(new_run, [*ahead, own]):
            locks.callback(system.take_lock(run.supervisor_lock).release)
            locks.callback((turn := queue.Turn(run)).leave)
        assert bool(turn.waits_for()) == waits
