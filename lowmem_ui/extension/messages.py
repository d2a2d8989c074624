"""The messages between the tab in the host and its backend, beyond those that every job has."""

from typing import Any

from lowmem_ui.protocol import Message


class Call(Message, kind="call"):
    name: str
    args: list[Any]
    kwargs: dict[str, Any]


class Iteration(Message, kind="iteration"):
    """A call's answer if it returns an iterator. Sent back, it asks for the next item, or closes the iterator."""

    handle: int
    close: bool = False


class Bytes(Message, kind="bytes"):
    base64: str
