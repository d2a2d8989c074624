"""Writes and reads events.jsonl, which records everything that happened to a run, one event per line."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from lowmem_ui import protocol, system
from lowmem_ui.protocol import Message
from lowmem_ui.runs.events import Ended, Saved

_RESERVE_BYTES = 2**20


def event_line(event: Message) -> str:
    return event.line(time=round(time.time(), 3))


class EventLog:
    """Appends events, and never fails: what cannot be written waits in memory for the next try."""

    def __init__(self, path: Path | Callable[[], Path]) -> None:
        """Open the log. `path` may be a function that returns the current path, for a log whose folder may move."""
        self._locate, self._lock = path if callable(path) else lambda: path, threading.Lock()
        self._unwritten = b"\n"  # Ends a line that a power cut may have torn.
        with contextlib.suppress(OSError):
            self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    @property
    def _reserve(self) -> Path:
        """The path of a filler file that is deleted when the disk fills, so that the run can still report that."""
        return self._locate().with_name("reserve.bin")

    def report(self, event: Message) -> None:
        with self._lock:
            self._unwritten += event_line(event).encode()
            sync = isinstance(event, Saved | Ended)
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


def read_events(path: Path, offset: int = 0) -> Iterator[tuple[Message, float, int]]:
    """Yield each event after `offset`, with its time and its end offset. Partly written lines are skipped."""
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            offset += len(line)
            with contextlib.suppress(ValueError):
                if line.endswith(b"\n"):
                    yield *protocol.decode(line, "time"), offset
