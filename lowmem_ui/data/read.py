"""From a user's file to its rows, each with the place that a message can point to."""

import io
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import chardet

from lowmem_ui.data import limits, tables, whatsapp
from lowmem_ui.data.columns import named_in
from lowmem_ui.data.findings import Findings
from lowmem_ui.data.histories import ChatHistory
from lowmem_ui.data.json_rows import Rows, json_rows
from lowmem_ui.data.sources import SUFFIXES
from lowmem_ui.errors import InputError
from lowmem_ui.plan.settings import Recipe

_SAMPLE_CHARACTERS = 2**17
_LOOKS_LIKE_JSON = re.compile(r'[\s\ufeff]*(```\w*\s*)?(\[\s*)*\{\s*"[^"\n]*"\s*:')
_KINDS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "table"),
    **dict.fromkeys([".md", ".markdown"], "text"),
}


class DataFile:
    def __init__(self, path: Path, name: str, recipe: Recipe, findings: Findings) -> None:
        self.name, self.num_bytes = name, path.stat().st_size
        self.description = ""  # How it was read, once it has been.
        self.speakers: Counter[str] = Counter()  # Of a chat history.
        self.share_read: Callable[[], float] = lambda: 1.0
        self._path, self._recipe, self._findings = path, recipe, findings
        self._named = named_in(recipe)

    def rows(self) -> Rows:
        try:
            with self._path.open("rb") as file:
                start, suffix = file.peek(4)[:4], self._path.suffix.lower()
                if suffix not in (*SUFFIXES, "") and not self._recipe.read_as:
                    remedy = "Unpack it first." if suffix == ".zip" else f"Save it as one of {' '.join(SUFFIXES)}"
                    raise InputError(f"{self.name} is not a kind of file that is read. {remedy}")
                if suffix == ".epub":
                    yield from self._book()
                elif start == b"PK\x03\x04" or suffix == ".xlsx":
                    yield from self._workbook(file)
                elif start == b"PAR1" or suffix == ".parquet":
                    yield from self._parquet(file)
                else:
                    yield from self._textual(file)
        except OSError as error:
            raise InputError(f"{self.name} cannot be read ({error}). Close any program that has it open.") from None
        self.share_read = lambda: 1.0

    def _textual(self, file: IO[bytes]) -> Rows:
        encoding, is_ascii = self._encoding()
        self.share_read = lambda: file.tell() / max(self.num_bytes, 1)
        stream = io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding)
        try:
            sample = stream.read(_SAMPLE_CHARACTERS)
            stream.seek(0)
            kind, dialect = self._kind(sample)
            table = f"a table with {tables.SEPARATORS[dialect.separator]}"
            self.description = {"json": "JSON", "table": table}.get(kind, "plain text")
            self.description += "" if is_ascii else f", in {encoding}"
            if kind == "json":
                for spot, row in json_rows(self.name, stream, self._findings):
                    yield from self._history(row) if isinstance(row, ChatHistory) else [(spot, row)]
            elif not self._recipe.read_as and (phone := whatsapp.phone_of(sample)):
                yield from self._history(whatsapp.history_of(self.name, phone, stream))
            elif kind == "table":
                cells = tables.delimited_cells(self.name, stream, dialect)
                yield from tables.table_rows(self.name, cells, "line", self._named, self._findings)
            else:
                yield "the text", stream.read()
        except UnicodeError:
            raise InputError(
                f"{self.name} is not all in {encoding}. Save it again as UTF-8, or name its encoding with --encoding."
            ) from None

    def _encoding(self) -> tuple[str, bool]:
        """Also whether the file has nothing but ASCII, so that there is no need to speak of it."""
        content = self._path.read_bytes()
        encoding = self._recipe.encoding or _encoding_of(content)
        if encoding is None:
            raise InputError(f"{self.name} does not hold text. Save it as UTF-8, or name its encoding with --encoding.")
        if not (self._recipe.encoding or content.isascii() or encoding.lower().startswith("utf")):
            sentence = (
                f"Read {{}} as {encoding}, which is a guess. If letters look wrong, name another with --encoding."
            )
            self._findings.add(sentence, self.name, "file")
        return encoding, content.isascii()

    def _kind(self, sample: str) -> tuple[str, tables.Dialect]:
        dialect = tables.find_dialect(sample, self._named)
        by_name = _KINDS.get(self._path.suffix.lower())
        if self._recipe.read_as or by_name == "text":
            return self._recipe.read_as or "text", dialect
        if _LOOKS_LIKE_JSON.match(sample):
            return "json", dialect
        return by_name or ("table" if dialect.is_surely_a_table or len(self._named) > 1 else "text"), dialect

    def _history(self, history: ChatHistory) -> Rows:
        self.description, self.speakers = f"a {history.messenger} history", history.speakers()
        if self._recipe.speaker:
            chats = list(history.chats(self._recipe.speaker, self.name, self._findings))
            yield from self._counting(iter(chats), len(chats))

    def _book(self) -> Rows:
        from lowmem_ui.data import books

        chapters = books.chapters(self.name, self._path)
        self.description = "an EPUB book"
        yield from self._counting(iter(chapters), len(chapters))

    def _workbook(self, file: IO[bytes]) -> Rows:
        from lowmem_ui.data import workbooks

        sheet = workbooks.open_sheet(self.name, file, self._recipe.sheet, self._named, self._findings)
        self.description = f'an Excel workbook, sheet "{sheet.title}"'
        cells = workbooks.sheet_cells(sheet)
        rows = tables.table_rows(self.name, cells, "row", self._named, self._findings)
        yield from self._counting(rows, sheet.max_row or 1)

    def _parquet(self, file: IO[bytes]) -> Rows:
        import pyarrow
        import pyarrow.parquet

        self.description = "Parquet"
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            limits.require_size(f"{self.name}, unpacked,", sum(group.total_byte_size for group in groups))
            rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
            numbered = ((f"row {n}", {key: _without_nulls(row[key]) for key in row}) for n, row in enumerate(rows, 1))
            yield from self._counting(numbered, table.metadata.num_rows)
        except pyarrow.ArrowException:
            raise InputError(f"{self.name} is damaged, or is not a Parquet file. Download it again.") from None

    def _counting(self, rows: Rows, total: int) -> Rows:
        done = 0
        self.share_read = lambda: min(done / max(total, 1), 1)
        for row in rows:
            done += 1
            yield row


def _encoding_of(content: bytes) -> str | None:
    encoding: str | None = chardet.detect(content, max_bytes=max(len(content), 1), prefer_superset=True)["encoding"]
    return encoding


def _without_nulls(value: Any) -> Any:
    """Parquet gives every row the fields of all rows, so a tool call would get the other tools' arguments."""
    if isinstance(value, dict):
        return {name: _without_nulls(part) for name, part in value.items() if part is not None}
    return [_without_nulls(part) for part in value] if isinstance(value, list) else value
