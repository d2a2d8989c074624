"""The rows of a JSON file, one at a time: an array, JSON Lines, a list wrapped in an object, or a history."""

import json
import re
from typing import IO, Any

from lowmem_ui.data import limits
from lowmem_ui.data.findings import Findings
from lowmem_ui.data.readers.column_names import count_known
from lowmem_ui.data.readers.messengers import history_in
from lowmem_ui.data.readers.rows import Number, Rows, is_chat, is_turn
from lowmem_ui.errors import InputError

_CONTENT = re.compile(r"[^\s\ufeff]")  # Concatenated files may have a byte order mark between them.
_DECODER = json.JSONDecoder(strict=False, parse_float=Number, parse_constant=Number)
_CHUNK = 8192


def json_rows(name: str, stream: IO[str], findings: Findings) -> Rows:
    cursor, is_first = _Cursor(name, stream), True
    while first := cursor.peek():
        if first in "`/#":  # Skip a comment, or the Markdown fence around JSON that was copied from a chat.
            cursor.skip_line()
            continue
        line = f"line {cursor.line}"
        if first == "[":
            yield from _array(cursor, line)
        else:
            value = cursor.value(may_be_everything=is_first)
            if is_first and (history := history_in(name, value)):
                yield line, history
            elif is_first and not cursor.peek() and (wrapped := _wrapped(name, value, findings)) is not None:
                yield from ((f"row {number}", row) for number, row in enumerate(wrapped, 1))
            else:
                yield line, value
        is_first = False
        cursor.take(",")


def _array(cursor: "_Cursor", line: str) -> Rows:
    """Yield the rows of a JSON array. An array of turns is yielded whole, as one chat."""
    cursor.take("[")
    number = 0
    turns: list[Any] = []
    while not cursor.take("]"):
        value = cursor.value()
        number += 1
        if turns or (number == 1 and is_turn(value) and not count_known(list(value), ()) > 1):
            turns.append(value)
        else:
            yield f"row {number}", value
        if not cursor.take(",") and cursor.peek() != "]":
            raise cursor.error("Expecting ',' or ']'" if cursor.peek() else "The file ends before its list does")
    if turns:
        yield line, turns


def _wrapped(name: str, value: Any, findings: Findings) -> list[Any] | None:
    """Return the rows nested inside a file's only JSON value, or None if that value is itself a row."""
    if not isinstance(value, dict) or not value or any(map(is_chat, value.values())):
        return None
    parts = list(value.values())
    if all(isinstance(part, dict) for part in parts) and not count_known(list(value), ()):
        if any(count_known(list(part), ()) for part in parts):
            return parts if len(parts) > 1 else _wrapped(name, parts[0], findings) or parts
    elif count_known(list(value), ()) > 1:
        return _from_columns(value)
    lists = [key for key, part in value.items() if isinstance(part, list) and part and isinstance(part[0], dict | list)]
    if len(lists) > 1 and "train" not in lists:
        raise InputError(
            f"{name} holds several lists ({', '.join(lists)}). Save the one to learn in a file of its own."
        )
    if lists:
        chosen = "train" if len(lists) > 1 else lists[0]
        if others := [key for key in value if key != chosen]:
            findings.remark(f'{name}: only the list "{chosen}" is read, and not {", ".join(others[:10])}.')
        return list(value[chosen])
    if len(parts) == 1 and isinstance(parts[0], dict):
        return _wrapped(name, parts[0], findings)
    return parts[0] if len(parts) == 1 and isinstance(parts[0], list) else None


def _from_columns(table: dict[str, Any]) -> list[Any] | None:
    """Convert a table that is stored by column to rows, or return None if it is not one.

    pandas and datasets write each column as a list, or as an object keyed by row.
    """
    cells = [list(column.values()) if isinstance(column, dict) else column for column in table.values()]
    if not all(isinstance(column, list) and len(column) == len(cells[0]) for column in cells):
        return None
    return [dict(zip(table, row, strict=True)) for row in zip(*cells, strict=True)]


class _Cursor:
    """Parses JSON from a stream, holding little more of the file in memory than the current value."""

    def __init__(self, name: str, stream: IO[str]) -> None:
        self._name, self._stream = name, stream
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """Skip whitespace and return the next character without consuming it, or an empty string at the end."""
        while not (match := _CONTENT.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(match.start())
        return match[0]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def skip_line(self) -> None:
        while (end := self._text.find("\n", self._at)) < 0 and self._read_more():
            pass
        self._at = end if end >= 0 else len(self._text)

    def value(self, *, may_be_everything: bool = False) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut_short = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 12
                if len(self._text) - self._at > limits.ROW_CHARACTERS and not may_be_everything:
                    raise limits.too_long(f"The row at line {self.line} of {self._name}") from None
                if not is_cut_short or not self._read_more():
                    raise self.error(error.msg, error.pos) from None
            except RecursionError:
                raise self._too_deep() from None
            except ValueError:
                raise self.error("A number has thousands of digits") from None
            else:
                if end < len(self._text) or not self._read_more():  # A number may go on in the next chunk.
                    break
        brackets = self._text.count("[", self._at, end) + self._text.count("{", self._at, end)
        if brackets > limits.NESTING and _is_deeper(value, limits.NESTING):
            raise self._too_deep()
        self._move_to(end)
        return value

    def error(self, problem: str, position: int | None = None) -> InputError:
        position = self._at if position is None else position
        line = self.line + self._text.count("\n", self._at, position)
        begun = f", in the row that begins at line {self.line}" if line != self.line else ""
        near = " ".join(self._text[max(position - 30, 0) : position + 10].split())
        return InputError(
            f"{self._name} is not valid JSON at line {line}{begun}: {problem.removesuffix(' at')}, near `{near}`. "
            "Repair it there."
        )

    def _too_deep(self) -> InputError:
        return InputError(
            f"{self._name} is nested too deeply at line {self.line}; the limit is {limits.NESTING} levels. "
            "Give a flat list of examples."
        )

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        if more := self._stream.read(max(len(self._text) - self._at, _CHUNK)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return not levels or any(
        _is_deeper(part, levels - 1) for part in (value.values() if isinstance(value, dict) else value)
    )
