"""What a reader yields: pairs of a place in the file, such as "line 3", and the row found there."""

from collections.abc import Iterator
from typing import Any, NotRequired, TypedDict

Rows = Iterator[tuple[str, Any]]


class Message(TypedDict):
    role: str
    content: str
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    reasoning_content: NotRequired[str]
    weight: NotRequired[int]  # 0 marks an answer that is there as context, and is not learned.


class Number(float):
    """A number from a JSON file that remembers how it was typed, so that 1.50 is not learned as 1.5."""

    def __init__(self, typed: str) -> None:
        self.typed = typed


def is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    # Gemini may leave out the role of a user's turn.
    return any(str(name).strip().lower() in ("role", "from") for name in value) or list(value) == ["parts"]


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_turn(value[0])
