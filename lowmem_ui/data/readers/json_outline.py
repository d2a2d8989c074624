"""The outline of a JSON value that is too large to hold, from which its shape is told and its rows are then read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from lowmem_ui.data import limits
from lowmem_ui.data.readers.json_cursor import Cursor, TooLong

Reopen = Callable[[], IO[str]]
_MOST_HELD_CHARACTERS = 2**18
_MOST_MEMBERS = 100


@dataclass
class _Place:
    """Where in its file a list or an object begins, and how many members it has."""

    name: str
    reopen: Reopen
    offset: int
    line: int
    length: int = 0

    def cursor(self, stream: IO[str]) -> Cursor:
        for start in range(0, self.offset, _MOST_HELD_CHARACTERS):  # A text stream cannot seek to a character.
            stream.read(min(self.offset - start, _MOST_HELD_CHARACTERS))
        return Cursor(self.name, stream, self.line)


class _LongList(list[Any]):
    """The first items of a list whose others are left in the file."""

    place: _Place


class _LongObject(dict[str, Any]):
    """The first fields, and the long ones, of an object whose others are left in the file."""

    place: _Place


def outline(name: str, cursor: Cursor, reopen: Reopen, depth: int = 0) -> Any:
    """Consume the next value and return it, with each long list or object in it cut down to its beginning."""
    opening = cursor.peek()
    try:
        return cursor.value(_MOST_HELD_CHARACTERS if opening in ("[", "{") else math.inf)
    except TooLong:
        if depth > limits.NESTING:
            raise cursor.too_deep() from None
    kept = _LongList() if opening == "[" else _LongObject()
    kept.place = _Place(name, reopen, cursor.offset, cursor.line)
    for key in cursor.members():
        kept.place.length += 1
        part = outline(name, cursor, reopen, depth + 1)
        if isinstance(kept, list):
            kept += [part] * (len(kept) < _MOST_MEMBERS)
        elif len(kept) < _MOST_MEMBERS or isinstance(part, _LongList):
            kept[str(key)] = part
    return kept


def length_of(value: list[Any] | dict[str, Any]) -> int:
    return value.place.length if isinstance(value, _LongList | _LongObject) else len(value)


def parts_of(value: list[Any] | dict[str, Any]) -> Iterator[Any]:
    """Yield all the items of an outlined list, or all the values of an outlined object, each in full."""
    if not isinstance(value, _LongList | _LongObject):
        yield from value.values() if isinstance(value, dict) else value
        return
    with value.place.reopen() as stream:
        cursor = value.place.cursor(stream)
        for _ in cursor.members():
            yield cursor.value()


def in_full(value: Any) -> Any:
    if not isinstance(value, _LongList | _LongObject):
        return value
    with value.place.reopen() as stream:
        return value.place.cursor(stream).value(math.inf)
