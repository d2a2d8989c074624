"""Starts a worker process for each rank. The others live only as long as rank 0, and one failure ends them all."""

import contextlib
import json
import os
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import IO, TypedDict

from lowmem_ui import protocol, system
from lowmem_ui.protocol import Notice
from lowmem_ui.runs.events import ActivityChanged, Report


class WorkerOptions(TypedDict, total=False):
    """What a worker is told as it starts."""

    run: str
    created: float  # The run's creation time, to check that the folder still holds the same run.
    devices: str | None  # The budget's `devices` setting at the time that the ranks were started.
    device: str | None  # This rank's device. With None, the worker chooses.
    store: str  # The rendezvous file through which several ranks connect.
    had_no_vram: bool  # The budget allowed no VRAM when the device was chosen.
    restarted: bool
    was_out_of_memory: bool  # The previous worker ran out of memory, and exited to get an unfragmented heap.
    # The planned peak of an earlier worker that died, or may have died, for lack of RAM or VRAM respectively.
    failed_ram_bytes: int
    failed_vram_bytes: int


class Ranks(contextlib.ExitStack):
    """Starts every rank. `leader` is rank 0's process."""

    def __init__(
        self, module: str, options: WorkerOptions, devices: list[str | None], log: IO[bytes] | int, report: Report
    ) -> None:
        super().__init__()
        self.lost: tuple[int, int] | None = None  # The rank and the exit code of the first to fail.
        self._module, self._report, self.are_connected = module, report, False
        self._dismissed: list[subprocess.Popen[str]] = []
        if len(devices) > 1:
            options = {**options, "store": str(Path(self.enter_context(tempfile.TemporaryDirectory()), "store"))}
        self.leader, *others = (
            self._start({**options, "device": name}, rank, len(devices), log) for rank, name in enumerate(devices)
        )
        for rank, process in enumerate(others, 1):
            watcher = threading.Thread(target=self._watch, args=[rank, process], daemon=True)
            watcher.start()
            self.callback(watcher.join)
            self.callback(self._end, process)

    def _start(self, options: WorkerOptions, rank: int, size: int, log: IO[bytes] | int) -> subprocess.Popen[str]:
        place = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": size,
            "MASTER_ADDR": "127.0.0.1",
        }
        if size > 1:
            place["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or max(system.count_cores() // size, 1)
            place |= system.loopback_only_gloo()
        environment = {name: str(value) for name, value in place.items()}
        process = self.enter_context(
            system.start_process(system.python_command(self._module), errors_to=log, environment=environment)
        )
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin:
            json.dump(options, process.stdin)
        return process

    def _watch(self, rank: int, process: subprocess.Popen[str]) -> None:
        assert process.stdout
        for event, _ in protocol.read(process.stdout, "time"):
            if isinstance(event, Notice):
                self._report(Notice(f"Rank {rank}: {event.text}"))
            elif isinstance(event, ActivityChanged) and event.state != "starting":
                self._report(ActivityChanged(event.state, f"Rank {rank}: {event.text}"))
        if process.wait() and not self.lost and process not in self._dismissed:
            self.lost = (rank, process.returncode)
            # Once the ranks have connected, rank 0 notices the failure and saves. Before that, it would hang.
            if not self.are_connected and self.leader.poll() is None:
                self._dismissed.append(self.leader)
                system.kill_process(self.leader.pid)

    def first_failure(self) -> tuple[int, int]:
        """Return the rank whose exit ended the group, and its exit code."""
        has_failed = self.leader.returncode and self.leader not in self._dismissed
        return self.lost if self.lost and not has_failed else (0, self.leader.returncode)

    def _end(self, process: subprocess.Popen[str]) -> None:
        self.leader.wait()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.2)  # One that has just died must not be taken for one that we killed.
        if process.poll() is None:
            self._dismissed.append(process)
            system.kill_process(process.pid)
