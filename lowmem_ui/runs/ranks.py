"""The processes of a run's other ranks. They live only as long as rank 0, and if one dies, so does the group."""

import contextlib
import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from lowmem_ui import system

WORKER = "lowmem_ui.worker.train"
_GRACE_SECONDS = 20  # For rank 0 to save in.


class Ranks(contextlib.ExitStack):
    """Starts every rank. `leader` is rank 0's process."""

    def __init__(
        self, request: dict[str, Any], devices: list[str | None], log: IO[bytes] | int, on_note: Callable[[str], None]
    ) -> None:
        super().__init__()
        self.lost: tuple[int, int] | None = None  # The rank and the exit code of the first to fail.
        self._on_note = on_note
        self._dismissed: list[subprocess.Popen[str]] = []
        if len(devices) > 1:
            request = {**request, "store": str(Path(self.enter_context(tempfile.TemporaryDirectory()), "store"))}
        self.leader, *others = (
            self._start({**request, "device": name}, rank, len(devices), log) for rank, name in enumerate(devices)
        )
        for rank, process in enumerate(others, 1):
            watcher = threading.Thread(target=self._watch, args=[rank, process], daemon=True)
            watcher.start()
            self.callback(watcher.join)
            self.callback(self._end, process)

    def _start(self, request: dict[str, Any], rank: int, size: int, log: IO[bytes] | int) -> subprocess.Popen[str]:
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
            system.start_process(system.python_command(WORKER), errors_to=log, environment=environment)
        )
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin:
            json.dump(request, process.stdin)
        return process

    def _watch(self, rank: int, process: subprocess.Popen[str]) -> None:
        assert process.stdout
        for event in (json.loads(line) for line in process.stdout if line.endswith("\n")):
            if event["kind"] == "note":
                self._on_note(f"Rank {rank}: {event['text']}")
        code = process.wait()
        if code and not self.lost and process not in self._dismissed:
            self.lost = (rank, code)
        if code and self.leader.poll() is None:
            system.ask_to_end(self.leader.pid)
            try:
                self.leader.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                system.kill_process(self.leader.pid)

    def _end(self, process: subprocess.Popen[str]) -> None:
        self.leader.wait()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.2)  # One that has just died must not be taken for one that we killed.
        if process.poll() is None:
            self._dismissed.append(process)
            system.kill_process(process.pid)
