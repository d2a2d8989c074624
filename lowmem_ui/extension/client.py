"""Stands in for `lowmem_ui.api.for_page` inside the host, and forwards each call to our own interpreter."""

import base64
import contextlib
import itertools
import os
import queue
import subprocess
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lowmem_ui import protocol
from lowmem_ui.errors import JobError
from lowmem_ui.extension.messages import Bytes, Call, Iteration
from lowmem_ui.protocol import Done, Failure, Message, Result

_GONE = Failure("lowmem_ui's backend ended. Runs are not affected; try again.", "died")
# These variables describe the host's Python, and would mislead ours.
_NOT_INHERITED = (
    "PYTHONHOME",
    "PYTHONPATH",
    "PYTHONNOUSERSITE",
    "VIRTUAL_ENV",
    "LD_LIBRARY_PATH",
    "CUDA_HOME",
    "CUDA_PATH",
)


class Client:
    def __init__(self, python: str, package: str, home: str) -> None:
        self._python = python
        self._environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        self._environment |= {"LOWMEM_HOME": home, "PYTHONUTF8": "1"}
        if Path(package).parent.name != "site-packages":
            self._environment["PYTHONPATH"] = str(Path(package).parent)
        self._connection: _Connection | None = None
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._call, name)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            if self._connection is None or not self._connection.is_open:
                self._connection = _Connection(self._python, self._environment)
            connection = self._connection
        reply = connection.ask(Call(name, list(args), kwargs))
        return _items(connection, reply) if isinstance(reply, Iteration) else _value_of(reply)


def _items(connection: "_Connection", iteration: Iteration) -> Iterator[Any]:
    """Yield the items of an iterator in the backend. Each is fetched on demand, so a slow download buffers only one."""
    try:
        while reply := connection.ask(iteration):
            yield _value_of(reply)
    finally:
        # Close on a new thread: the garbage collector may run this on one that holds the connection's lock.
        threading.Thread(target=connection.close_iterator, args=[iteration.handle], daemon=True).start()


def _value_of(reply: Message | None) -> Any:
    assert isinstance(reply, Bytes | Result)
    return base64.b64decode(reply.base64) if isinstance(reply, Bytes) else reply.value


class _Connection:
    def __init__(self, python: str, environment: dict[str, str]) -> None:
        try:
            self._process = subprocess.Popen(
                [python, "-P", "-m", "lowmem_ui.extension.backend"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                encoding="utf-8",
                env=environment,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except OSError as error:
            raise JobError(
                f"lowmem_ui's Python, {python}, cannot be started ({error.strerror}). "
                "Run `lowmem install-extension` again."
            ) from None
        self.is_open = True
        self._numbers = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[Message]] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._read, daemon=True).start()

    def ask(self, request: Message) -> Message | None:
        """Send a request and wait for the backend's reply, which is one message or None."""
        inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        with self._lock, contextlib.suppress(OSError):  # If the backend has died, `_read` fails this request.
            if not self.is_open:
                raise _GONE.error()
            self._waiting[number := next(self._numbers)] = inbox
            print(request.line(number=number), end="", file=self._process.stdin, flush=True)
        reply = None
        while not isinstance(message := inbox.get(), Done | Failure):
            reply = message
        if isinstance(message, Failure):
            raise message.error()
        return reply

    def close_iterator(self, handle: int) -> None:
        with contextlib.suppress(JobError):
            self.ask(Iteration(handle, close=True))

    def _read(self) -> None:
        assert self._process.stdout
        with contextlib.suppress(ValueError):
            for message, number in protocol.read(self._process.stdout):
                self._waiting[number].put(message)
                if isinstance(message, Done | Failure):
                    del self._waiting[number]
        with self._lock:
            self.is_open = False
            for inbox in self._waiting.values():
                inbox.put(_GONE)
        self._process.kill()
        self._process.wait()
