"""events.jsonl: all that happened to a run, one JSON object a line. Its state is derived from these."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from lowmem_ui import system

Event = dict[str, Any]
_RESERVE_BYTES = 2**20
_SYNCED_KINDS = ("saved", "ended")


class Report(Protocol):
    def __call__(self, kind: str, **fields: Any) -> None: ...


def event_line(kind: str, **fields: Any) -> str:
    return json.dumps({"kind": kind, "time": round(time.time(), 3), **fields}) + "\n"


class EventLog:
    """Appends events, and never fails: what cannot be written waits in memory for the next try."""

    def __init__(self, path: Path | Callable[[], Path]) -> None:
        """A function gives the path of a log that may move."""
        self._locate, self._lock = path if callable(path) else lambda: path, threading.Lock()
        self._unwritten = b"\n"  # Ends a line that a power cut may have torn.
        with contextlib.suppress(OSError):
            self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    @property
    def _reserve(self) -> Path:
        """Space to give up when the disk fills, so that the run can still say that it has."""
        return self._locate().with_name("reserve.bin")

    def report(self, kind: str, **fields: Any) -> None:
        self.append(event_line(kind, **fields), kind=kind)

    def append(self, line: str, *, kind: str) -> None:
        with self._lock:
            self._unwritten += line.encode()
            sync = kind in _SYNCED_KINDS
            if not self._write(sync):
                self.close()
                self._write(sync)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._reserve.unlink()

    def _write(self, sync: bool) -> bool:
        try:
            with self._locate().open("ab", buffering=0) as file:
                while self._unwritten:
                    self._unwritten = self._unwritten[file.write(self._unwritten) :]
                if sync:
                    system.sync_file(file)
        except OSError:
            return False
        return True


def read_events(path: Path, offset: int = 0) -> Iterator[tuple[Event, int]]:
    """Each whole event after `offset`, with the offset of its end. Torn lines are passed over."""
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            offset += len(line)
            with contextlib.suppress(ValueError):
                event = json.loads(line)
                if line.endswith(b"\n") and isinstance(event, dict) and "kind" in event:
                    yield event, offset
