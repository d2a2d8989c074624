"""The messages between the tab in the host and its backend, beyond those that every job has."""

from typing import Any

from lowmem_ui.protocol import Message


class Call(Message, kind="call"):
    name: str
    args: list[Any]
    kwargs: dict[str, Any]


class Iteration(Message, kind="iteration"):
    """The reply to a call that returns an iterator. The client sends it back to get the next item or to close it."""

    handle: int
    close: bool = False


class Bytes(Message, kind="bytes"):
    base64: str
