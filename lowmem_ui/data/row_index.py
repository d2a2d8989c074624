"""Keeps the examples and skipped rows of some data in a SQLite file, so that any can be found without reading again."""

import itertools
import json
import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal, TypedDict

from lowmem_ui import system
from lowmem_ui.data.preview import Stretch

Only = Literal["all", "longest", "cut", "skipped"]

PAGE_SIZE = 10
_CONDITIONS = {
    "all": "skipped IS NULL",
    "longest": "skipped IS NULL",
    "cut": "is_cut",
    "skipped": "skipped IS NOT NULL",
}
_MOST_SHOWN_CHARACTERS = 30_000


class FoundRow(TypedDict):
    place: str
    stretches: list[Stretch]
    length: int  # In tokens, or without a model in characters.
    is_cut: bool
    skipped_because: str | None


class FoundRows(TypedDict):
    rows: list[FoundRow]
    page: int
    num_pages: int
    num_found: int


class IndexWriter:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE rows (place, text, marks, length, is_cut, skipped)")

    def add(self, place: str, stretches: list[Stretch], length: int, *, is_cut: bool) -> None:
        marks = json.dumps([[len(each["text"]), each["learned"]] for each in stretches])
        self._insert(place, "".join(each["text"] for each in stretches), marks, length, is_cut, None)

    def skip(self, place: str, reason: str, row: object) -> None:
        text = "" if row is None else json.dumps(row, ensure_ascii=False, default=str)[:_MOST_SHOWN_CHARACTERS]
        self._insert(place, text, json.dumps([[len(text), False]] if text else []), 0, False, reason)

    def _insert(self, *values: object) -> None:
        # A file's name, or a row that is skipped for it, may hold half of a surrogate pair, which SQLite refuses.
        storable = [each.encode(errors="replace").decode() if isinstance(each, str) else each for each in values]
        self._database.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", storable)


@contextmanager
def writing(path: Path) -> Iterator[IndexWriter]:
    """Yield a writer for a new index, which appears at `path` only once it is whole."""
    with system.scratch_folder(path.parent) as scratch:
        with closing(sqlite3.connect(scratch / path.name)) as database, database:
            yield IndexWriter(database)
        system.rename(scratch / path.name, path)


def find(path: Path, search: str, only: Only, page: int) -> FoundRows:
    """Return one page of the rows whose text or place has `search`. A page beyond either end gives that end."""
    wanted = " ".join(search.casefold().split())
    with closing(sqlite3.connect(path)) as database:
        database.create_function("has", 1, lambda text: wanted in " ".join(text.casefold().split()))
        matching = f"FROM rows WHERE {_CONDITIONS[only]}" + " AND (has(text) OR has(place))" * bool(wanted)
        order = "length DESC, rowid" if only == "longest" else "rowid"
        numbers = [number for (number,) in database.execute(f"SELECT rowid {matching} ORDER BY {order}")]
        num_pages = max(math.ceil(len(numbers) / PAGE_SIZE), 1)
        page = min(max(page, 1), num_pages)
        rows = [
            _row(*database.execute("SELECT * FROM rows WHERE rowid = ?", [number]).fetchone())
            for number in numbers[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]
        ]
    return {"rows": rows, "page": page, "num_pages": num_pages, "num_found": len(numbers)}


def _row(place: str, text: str, marks: str, length: int, is_cut: int, skipped: str | None) -> FoundRow:
    parts = json.loads(marks)
    starts = itertools.accumulate((size for size, _ in parts), initial=0)
    stretches = [
        Stretch(text=text[start : start + min(size, _MOST_SHOWN_CHARACTERS)], learned=is_learned)
        for start, (size, is_learned) in zip(starts, parts, strict=False)
    ]
    return {
        "place": place,
        "stretches": stretches,
        "length": length,
        "is_cut": bool(is_cut),
        "skipped_because": skipped,
    }
