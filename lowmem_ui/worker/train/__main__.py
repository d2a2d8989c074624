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

from lowmem_ui import jobs
from lowmem_ui.runs import backup
from lowmem_ui.runs.events import EventLog, event_line
from lowmem_ui.runs.folder import RunFolder, is_run
from lowmem_ui.runs.following import FollowedRun
from lowmem_ui.runs.ranks import Briefing
from lowmem_ui.runs.supervisor import RESTART_EXIT


class _Reporter:
    """Sends events to the supervisor or, if there is none or it has been killed, writes them itself."""

    def __init__(self, run: RunFolder, channel: IO[str] | None) -> None:
        self._run, self._channel = run, channel
        self._own_log = None if channel else EventLog(lambda: run.events)
        self._lock = threading.Lock()

    def __call__(self, kind: str, **fields: Any) -> None:
        line = event_line(kind, **fields)
        with self._lock:
            if self._own_log is None:
                try:
                    print(line, end="", file=self._channel, flush=True)
                    return
                except OSError:
                    if os.environ.get("RANK", "0") != "0":
                        return
                    self._own_log = EventLog(lambda: self._run.events)
            self._own_log.append(line, kind=kind)


def _launched_device() -> str | None:
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return "cpu"
    return f"cuda:{os.environ['LOCAL_RANK']}" if "LOCAL_RANK" in os.environ else None


def main() -> int:
    """With a run's folder as its argument, it has been started by `accelerate launch` and has no supervisor."""
    is_leader, is_supervised = os.environ.get("RANK", "0") == "0", len(sys.argv) < 2
    briefing: Briefing = json.load(sys.stdin) if is_supervised else {"run": sys.argv[1], "device": _launched_device()}
    run = FollowedRun(Path(briefing["run"])) if is_run(Path(briefing["run"])) or not is_supervised else None
    if run is None or briefing.get("created", run.record.created) != run.record.created:
        return RESTART_EXIT  # Its folder was renamed just now, and the supervisor knows where it went.
    report = _Reporter(run, jobs.claim_output() if is_supervised or not is_leader else None)
    if is_leader:
        if not run.hold(run.worker_lock):
            raise RuntimeError("Another worker holds this run.")
        if not is_supervised:
            run.clear_requests()
            backup.start(run)
        report("worker", pid=os.getpid())
    must_end = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: must_end.set())

    # torch takes seconds to import, and the lock should not wait for it.
    from lowmem_ui.worker.train.worker import live

    gc.freeze()  # Or each collection of garbage would walk through all of torch and transformers.
    return live(run, briefing, report, lambda: must_end.is_set() or run.is_lost)


if __name__ == "__main__":
    try:
        jobs.leave(main())
    except Exception:
        traceback.print_exc()
    finally:
        jobs.leave(1)
