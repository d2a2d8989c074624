"""Work that runs in a process of its own, so that the caller loads no torch and survives its death.

The caller writes one JSON request to the job's input. The job answers with one JSON message a line.
"""

import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from typing import IO, Any, NoReturn

from lowmem_ui import system
from lowmem_ui.errors import InputError, JobError

Message = dict[str, Any]
Send = Callable[[Message], None]
_PROGRESS_SECONDS = 0.25


def messages(module: str, request: Message, *, title: str) -> Generator[Message, None, None]:
    """Run the job in `module` and yield what it sends. Leaving early kills it. `title` names it in errors."""
    with (
        tempfile.TemporaryFile() as log,
        system.start_process(system.python_command(module), errors_to=log) as process,
    ):
        assert process.stdin and process.stdout
        try:
            with process.stdin:
                json.dump(request, process.stdin)
            for message in map(json.loads, process.stdout):
                if "refused" in message:
                    raise InputError(message["refused"])
                if "failed" in message:
                    raise JobError(message["failed"])
                yield message
        except BaseException:
            system.kill_process(process.pid)
            raise
        if code := process.wait():
            log.seek(0)
            last_words = "\n".join(log.read().decode(errors="replace").splitlines()[-12:])
            cause = "was killed, perhaps for lack of RAM" if system.was_killed(code) else "failed"
            raise JobError(f"{title} {cause}. Nothing that was saved has changed.\n{last_words}".strip())


def serve(job: Callable[[Message, Send], None]) -> NoReturn:
    """The other end of `messages`: the whole life of a job's process."""
    channel = claim_output()

    def send(message: Message) -> None:
        print(json.dumps(message), file=channel, flush=True)

    try:
        job(json.load(sys.stdin), send)
    except InputError as error:
        send({"refused": str(error)})
    except JobError as error:
        send({"failed": str(error)})
    leave(0)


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
