"""From a user's file to its rows, each with the place that a message can point to."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

from lowmem_ui.errors import InputError

_TEXT_SUFFIXES = (".txt", ".md", ".text")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_CONTENT = re.compile(r"\S")


def require_readable(path: Path) -> None:
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"The data file {path} {problem}. Give a JSON, JSON Lines or text file.")
    if path.suffix.lower() not in _TEXT_SUFFIXES + _JSON_SUFFIXES:
        raise InputError(f"{path.name} is not a kind of file that can be read. Save it as .json, .jsonl or .txt.")


def read_rows(path: Path) -> Iterator[tuple[str, Any]]:
    require_readable(path)
    text = _text_of(path)
    if not text.strip():
        raise InputError(f"{path.name} is empty. Give a file with at least one example.")
    if path.suffix.lower() in _TEXT_SUFFIXES:
        return iter([("the text", {"text": text})])
    return _json_rows(path.name, text)


def _text_of(path: Path) -> str:
    content = path.read_bytes()
    encoding = chardet.detect(content, max_bytes=max(len(content), 1), prefer_superset=True)["encoding"]
    try:
        return content.decode(encoding or "utf-8").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise InputError(f"{path.name} is not text in any one encoding. Save it again as UTF-8.") from None


def _json_rows(name: str, text: str) -> Iterator[tuple[str, Any]]:
    """JSON values one after another, which covers an array and JSON Lines under either name."""
    decoder = json.JSONDecoder()
    position, line = 0, 1
    while match := _CONTENT.search(text, position):
        line += text.count("\n", position, match.start())
        try:
            value, position = decoder.raw_decode(text, match.start())
        except json.JSONDecodeError as error:
            raise InputError(
                f"{name} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. Repair it there."
            ) from None
        except RecursionError:
            raise InputError(f"{name} is nested too deeply at line {line}. Give a flat list of examples.") from None
        if isinstance(value, list) and not _is_chat(value):
            yield from ((f"row {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", {"messages": value} if isinstance(value, list) else value
        line += text.count("\n", match.start(), position)


def _is_chat(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, dict) and "role" in value for value in values)
