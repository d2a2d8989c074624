"""Work that runs in a process of its own, so that the caller loads no torch and survives its death.

The caller writes a JSON request to the job's input, and the job answers with one JSON message a line.
"""

import contextlib
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from typing import IO, Any, NoReturn

from lowmem_ui import failures, system
from lowmem_ui.errors import InputError, JobError

Message = dict[str, Any]
Send = Callable[[Message], None]
Job = Callable[[Message, Send], None]
_PROGRESS_SECONDS = 0.25


class JobDied(JobError):
    """A job's process ended without an answer."""

    def __init__(self, text: str, death: failures.Death) -> None:
        super().__init__(text)
        self.death = death


class Process:
    """A job's process, from the caller's side. `title` names it in errors."""

    def __init__(self, module: str, title: str) -> None:
        self._title, self._earlier_kills = title, system.count_memory_kills()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` does)
        self._process = system.start_process(system.python_command(module), errors_to=self._log)
        self.pid = self._process.pid

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Message) -> Generator[Message, None, None]:
        """Yield what the job sends. Leaving early kills it."""
        assert self._process.stdin and self._process.stdout
        try:
            with contextlib.suppress(OSError):  # If it is dead, its log says why.
                print(json.dumps(request), file=self._process.stdin, flush=True)
            for message in (json.loads(line) for line in self._process.stdout if line.endswith("\n")):
                if "ended" in message:
                    break
                yield message
            else:
                raise self._death()
        except BaseException:
            self.close()
            raise
        if message["ended"]:
            raise {"refused": InputError, "failed": JobError}[message["ended"]](message["text"])

    def close(self) -> None:
        if self.is_alive():
            system.kill_process(self.pid)
        self._log.close()
        with contextlib.suppress(OSError), self._process:
            pass

    def _death(self) -> JobDied:
        exit_code = self._process.wait()
        self._log.seek(0)
        log, for_memory = self._log.read().decode(errors="replace"), system.count_memory_kills() > self._earlier_kills
        death = failures.explain_death(exit_code, log, kernel_killed_for_memory=for_memory)
        text = f"{self._title} {death}. Nothing that was saved has changed. {death.remedy}".strip()
        ending = failures.excerpt_of(log) if death.is_unexplained else []  # For a bug report.
        return JobDied("\n".join([text, *ending]), death)


def messages(module: str, request: Message, *, title: str) -> Generator[Message, None, None]:
    """Run the job in `module` on one request."""
    with contextlib.closing(Process(module, title)) as process:
        yield from process.ask(request)


def serve(job: Job) -> NoReturn:
    """The other end of `messages`: the whole life of a job's process."""
    _answer(job, sys.stdin.readline(), claim_output())
    leave(0)


def serve_many(start: Callable[[Message, Send], Job]) -> NoReturn:
    """For a job that stays loaded: `start` takes the first request, and returns what takes the others."""
    channel = claim_output()
    started: list[Job] = []
    _answer(lambda request, send: started.append(start(request, send)), sys.stdin.readline(), channel)
    for line in sys.stdin if started else []:
        _answer(started[0], line, channel)
    leave(0)


def _answer(job: Job, request: str, channel: IO[str]) -> None:
    def send(message: Message) -> None:
        print(json.dumps(message), file=channel, flush=True)

    try:
        job(json.loads(request), send)
    except (InputError, JobError) as error:
        send({"ended": "refused" if isinstance(error, InputError) else "failed", "text": str(error)})
    else:
        send({"ended": None})


def progress(send: Send, title: str) -> Callable[[int, int], None]:
    """Sends how much of a phase is done, at its start, at its end and a few times a second between."""
    sent_at = -math.inf

    def on_progress(done: int, total: int) -> None:
        nonlocal sent_at
        if done == total or time.monotonic() - sent_at >= _PROGRESS_SECONDS:
            sent_at = time.monotonic()
            send({"title": title, "done": done, "total": total})

    return on_progress


def claim_output() -> IO[str]:
    """Keep standard output for messages. Whatever libraries print goes to the log instead."""
    channel = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    return channel


def leave(code: int) -> NoReturn:
    """Exit without the second that torch and transformers take to tear themselves down."""
    os._exit(code)
