"""Files of text: whether they hold JSON, a table, a chat history or prose."""

import io
import re
from collections.abc import Iterator
from typing import IO

from lowmem_ui.data.readers import chat_logs, tables, whatsapp
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.encodings import encoding_of
from lowmem_ui.data.readers.histories import ChatHistory
from lowmem_ui.data.readers.json_rows import json_rows
from lowmem_ui.data.readers.rows import Rows
from lowmem_ui.errors import InputError

_SAMPLE_CHARACTERS = 2**17
_MOST_ROWS_AHEAD = 1000
_EXAMPLE_CHARACTERS = 10_000  # About as much of a chat as fits the longest automatic max_length.
_LOOKS_LIKE_JSON = re.compile(r'[\s\ufeff]*(```\w*\s*)?(\[\s*)*\{\s*"[^"\n]*"\s*:')
_KINDS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "table"),
    **dict.fromkeys([".md", ".markdown"], "text"),
}


def read(file: DataFile, stream: IO[bytes]) -> Rows:
    encoding, is_ascii = encoding_of(file)
    file.share_read = lambda: stream.tell() / max(file.num_bytes, 1)
    text = io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding)
    try:
        sample = text.read(_SAMPLE_CHARACTERS)
        text.seek(0)
        kind, dialect = _kind(file, sample)
        table = f"a table with {tables.SEPARATORS[dialect.separator]}"
        file.description = {"json": "JSON", "table": table}.get(kind, "plain text")
        file.description += "" if is_ascii else f", in {encoding}"
        if kind == "json":
            yield from _json(file, text)
        elif not file.recipe.read_as and (phone := whatsapp.phone_of(sample)):
            yield from _history(file, whatsapp.history_of(file.name, phone, text))
        elif kind == "table":
            yield from _table(file, text, dialect)
        else:
            yield "the text", text.read()
    except UnicodeError:
        raise InputError(
            f"{file.name} is not all in {encoding}. Save it again as UTF-8, or name its encoding with --encoding.",
            setting="encoding",
        ) from None


def _kind(file: DataFile, sample: str) -> tuple[str, tables.Dialect]:
    dialect = tables.find_dialect(sample, file.named)
    by_name = _KINDS.get(file.path.suffix.lower())
    if file.recipe.read_as or by_name == "text":
        return file.recipe.read_as or "text", dialect
    if _LOOKS_LIKE_JSON.match(sample):
        return "json", dialect
    return by_name or ("table" if dialect.is_surely_a_table or len(file.named) > 1 else "text"), dialect


def _json(file: DataFile, text: io.TextIOWrapper) -> Rows:
    rows = json_rows(file, text, lambda: file.path.open(encoding=text.encoding))
    for spot, row in chat_logs.with_chats(file, rows):
        yield from _history(file, row) if isinstance(row, ChatHistory) else [(spot, row)]


def _table(file: DataFile, text: io.TextIOWrapper, dialect: tables.Dialect) -> Rows:
    # Rows are read ahead to find the header, so each is kept with the share of the file that had been read by its end.
    shares: dict[str, float] = {}

    def cells() -> Iterator[tuple[int, tables.Cells]]:
        for line, row in tables.delimited_cells(file.name, text, dialect):
            if len(shares) < _MOST_ROWS_AHEAD:
                shares[f"line {line}"] = share_now()
            yield line, row

    share_now, spot = file.share_read, ""
    file.share_read = lambda: shares.get(spot) or share_now()
    for spot, row in tables.table_rows(file.name, cells(), "line", file.named, file.findings):
        yield spot, row


def _history(file: DataFile, history: ChatHistory) -> Rows:
    file.description, file.speakers = f"a {history.messenger} history", history.speakers()
    if not file.recipe.speaker:
        return
    chats = list(history.chats(file.recipe.speaker, file.name, file.findings))
    # A long conversation becomes many examples, and so counts for as many.
    weights = [max(sum(len(turn["content"]) for turn in turns) / _EXAMPLE_CHARACTERS, 1) for _, turns in chats]
    done, total = 0.0, max(sum(weights), 1)
    file.share_read = lambda: done / total
    for chat, weight in zip(chats, weights, strict=True):
        done += weight
        yield chat
