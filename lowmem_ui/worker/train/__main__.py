"""The worker's process. The supervisor starts it, and reads its events from its output."""

import gc
import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import IO, Any

from lowmem_ui import jobs, system
from lowmem_ui.runs.events import EventLog, event_line
from lowmem_ui.runs.folder import RunFolder


class _Reporter:
    """Sends events to the supervisor or, if that has been killed, writes them itself."""

    def __init__(self, run: RunFolder, channel: IO[str]) -> None:
        self._run, self._channel = run, channel
        self._own_log: EventLog | None = None
        self._lock = threading.Lock()

    def __call__(self, kind: str, **fields: Any) -> None:
        line = event_line(kind, **fields)
        with self._lock:
            if self._own_log is None:
                try:
                    print(line, end="", file=self._channel, flush=True)
                    return
                except OSError:
                    self._own_log = EventLog(self._run.events)
            self._own_log.append(line, kind=kind)


def main() -> int:
    request = json.load(sys.stdin)
    run = RunFolder(Path(request["run"]))
    report = _Reporter(run, jobs.claim_output())
    lock = system.take_lock(run.worker_lock)
    if lock is None:
        raise RuntimeError("Another worker holds this run.")
    report("worker", pid=os.getpid())
    must_end = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: must_end.set())

    # torch takes seconds to import, and the lock should not wait for it.
    from lowmem_ui.worker.train.worker import live

    gc.freeze()  # Or each collection of garbage would walk through all of torch and transformers.
    return live(run, request, report, must_end.is_set)


if __name__ == "__main__":
    try:
        jobs.leave(main())
    except Exception:
        traceback.print_exc()
    finally:
        jobs.leave(1)
