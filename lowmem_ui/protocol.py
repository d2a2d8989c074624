"""How our processes talk: typed messages, one JSON object a line.

A request is answered by any number of messages with its number, and last by `Done` or `Failure`. A run's events are
messages too. Another program's Python loads this file, so it needs only the standard library.
"""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any, ClassVar, Generic, NoReturn, Self, TypeVar, dataclass_transform

from lowmem_ui.errors import Code, InputError, JobError, NeedsConsent

_Value = TypeVar("_Value", covariant=True)
_KINDS: dict[str, type["Message"]] = {}


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Message:
    """Each subclass is a frozen dataclass. Its `kind` names it on a pipe and in stored events, and so never changes."""

    kind: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, kind: str = "") -> None:
        super().__init_subclass__()
        cls.kind, _KINDS[kind] = kind, dataclass(frozen=True)(cls)

    def to_record(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return cls(**{name: value for name, value in record.items() if name in cls.__dataclass_fields__})

    def line(self, **envelope: float) -> str:
        return json.dumps({"kind": self.kind, **envelope, **self.to_record()}) + "\n"


class Result(Message, Generic[_Value], kind="result"):
    value: _Value


class Progressed(Message, kind="progress"):
    title: str
    done: int = 0
    total: int = 0  # 0 if it is not known.
    seconds_left: float | None = None


class Notice(Message, kind="note"):
    """Something that the user should read."""

    text: str
    step: int | None = None
    lacked_memory: bool = False  # It says that work is repeated because an allocation failed.


class Done(Message, kind="done"):
    pass


class Failure(Message, kind="failure"):
    """An error on its way to another process."""

    text: str
    code: Code = "failed"
    setting: str | None = None
    is_refusal: bool = False
    remedy: str = ""  # Kept apart from the text only where consent is needed.

    @classmethod
    def of(cls, error: InputError | JobError) -> "Failure":
        text, remedy = (error.reason, error.remedy) if isinstance(error, NeedsConsent) else (str(error), "")
        return cls(text, error.code, error.setting, isinstance(error, InputError), remedy)

    def error(self) -> InputError | JobError:
        if self.code == "needs_consent" and self.setting:
            return NeedsConsent(self.text, self.remedy, self.setting)
        return (InputError if self.is_refusal else JobError)(self.text, code=self.code, setting=self.setting)


Send = Callable[[Message], None]


def decode(line: str | bytes, envelope: str) -> tuple[Message, Any]:
    """The message on a line, and one value of its envelope. Raises ValueError if the line holds no whole message."""
    try:
        record = json.loads(line)
        return _KINDS[record["kind"]].from_record(record), record[envelope]
    except (KeyError, TypeError) as error:
        raise ValueError("The line holds no known message.") from error


def read(pipe: Iterable[str], envelope: str = "number") -> Iterator[tuple[Message, Any]]:
    """Decodes lines until the pipe closes. A process that is killed may leave its last line unfinished."""
    return (decode(line, envelope) for line in pipe if line.endswith("\n"))


def serve(answer: Callable[[Message, Send], None], *, concurrently: bool = False) -> NoReturn:
    """Answer the requests on standard input until it closes, and then end the process."""
    channel, lock = claim_output(), threading.Lock()

    def handle(request: Message, number: int) -> None:
        def send(message: Message) -> None:
            with lock:
                print(message.line(number=number), end="", file=channel, flush=True)

        try:
            answer(request, send)
        except (InputError, JobError) as error:
            send(Failure.of(error))
        else:
            send(Done())

    for numbered in read(sys.stdin):
        if concurrently:
            threading.Thread(target=handle, args=numbered, daemon=True).start()
        else:
            handle(*numbered)
    leave(0)


def claim_output() -> IO[str]:
    """Keep standard output for messages. Whatever libraries print goes to the log instead."""
    channel = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    return channel


def leave(code: int) -> NoReturn:
    """Exit without the second that torch and transformers take to tear themselves down."""
    os._exit(code)
