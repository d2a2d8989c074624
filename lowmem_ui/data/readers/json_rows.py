"""The rows of a JSON file, one at a time: an array, JSON Lines, a list wrapped in an object, or a history."""

from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from lowmem_ui.data.readers import chat_logs
from lowmem_ui.data.readers.column_names import NAMES, count_known, plain
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.json_cursor import Cursor
from lowmem_ui.data.readers.json_outline import Reopen, in_full, length_of, outline, parts_of
from lowmem_ui.data.readers.messengers import history_in, is_history
from lowmem_ui.data.readers.rows import Rows, is_chat, is_turn
from lowmem_ui.errors import InputError

_OF_A_TURN = NAMES["reasoning"].split()


class _Wrapped(NamedTuple):
    rows: Iterator[Any]
    total: int


def json_rows(file: DataFile, stream: IO[str], reopen: Reopen) -> Rows:
    """Yield the rows of `stream`. `reopen` opens the same text again, to come back to a list inside an object."""
    cursor, is_first, share_taken = Cursor(file.name, stream), True, file.share_read
    file.share_read = lambda: share_taken() * cursor.offset / max(cursor.num_read, 1)  # The cursor reads ahead.
    while first := cursor.peek():
        if first in "`/#":  # Skip a comment, or the Markdown fence around JSON that was copied from a chat.
            cursor.skip_line()
            continue
        line = f"line {cursor.line}"
        if first == "[":
            yield from _array(cursor, line)
        elif not is_first:
            yield line, cursor.value()
        elif is_history(value := outline(file.name, cursor, reopen)):
            yield line, history_in(file.name, in_full(value))
        elif cursor.peek() in ("", "`") and (wrapped := _wrapped(file, value)):
            numbered = ((f"row {number}", row) for number, row in enumerate(wrapped.rows, 1))
            yield from file.counting(numbered, wrapped.total)
        else:
            yield line, in_full(value)
        is_first = False
        cursor.take(",")


def _array(cursor: Cursor, line: str) -> Rows:
    """Yield the rows of a JSON array. An array of turns is yielded whole, as one chat."""
    turns: list[Any] = []
    for number, _ in enumerate(cursor.members(), 1):
        value = cursor.value()
        if turns or (number == 1 and _is_only_a_turn(value)):
            turns.append(value)
        else:
            yield f"row {number}", value
    if turns:
        yield line, turns


def _is_only_a_turn(value: Any) -> bool:
    """Return whether this is a turn, and not a row with a question, an answer and a column called "role"."""
    return is_turn(value) and count_known([name for name in value if plain(name) not in _OF_A_TURN], ()) <= 1


def _wrapped(file: DataFile, value: Any) -> _Wrapped | None:
    """Return the rows nested inside the outline of a file's only JSON value, or None if that value is itself a row."""
    if not isinstance(value, dict) or not value or chat_logs.is_log(value) or _holds_a_chat(value):
        return None
    parts = list(value.values())
    if all(isinstance(part, dict) for part in parts) and not count_known(list(value), ()):
        if any(count_known(list(part), ()) for part in parts):
            return _all_of(value) if len(parts) > 1 else _wrapped(file, parts[0]) or _all_of(value)
    elif count_known(list(value), ()) > 1:
        return _from_columns(value)
    lists = [key for key, part in value.items() if isinstance(part, list) and part and isinstance(part[0], dict | list)]
    if len(lists) > 1 and "train" not in lists:
        raise InputError(
            f"{file.name} holds several lists ({', '.join(lists)}). Save the one to learn in a file of its own."
        )
    if lists:
        chosen = "train" if len(lists) > 1 else lists[0]
        if others := [key for key in value if key != chosen]:
            file.findings.remark(f'{file.name}: only the list "{chosen}" is read, and not {", ".join(others[:10])}.')
        return _all_of(value[chosen])
    if len(parts) == 1 and isinstance(parts[0], dict):
        return _wrapped(file, parts[0])
    return _all_of(parts[0]) if len(parts) == 1 and isinstance(parts[0], list) else None


def _holds_a_chat(value: dict[str, Any]) -> bool:
    request = value.get("request")
    return any(map(is_chat, value.values())) or (isinstance(request, dict) and any(map(is_chat, request.values())))


def _all_of(rows: list[Any] | dict[str, Any]) -> _Wrapped:
    return _Wrapped(parts_of(rows), length_of(rows))


def _from_columns(table: dict[str, Any]) -> _Wrapped | None:
    """Convert a table that is stored by column to rows, or return None if it is not one.

    pandas and datasets write each column as a list, or as an object keyed by row.
    """
    if not all(isinstance(column, list | dict) for column in table.values()) or any(map(is_turn, table.values())):
        return None
    lengths = set(map(length_of, table.values()))
    if len(lengths) > 1:
        return None
    cells = zip(*map(parts_of, table.values()), strict=True)
    return _Wrapped((dict(zip(table, row, strict=True)) for row in cells), min(lengths))
