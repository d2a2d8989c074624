"""Files of text: their encoding, and whether they hold JSON, a table, a chat history or prose."""

import io
import re
from typing import IO

import chardet

from lowmem_ui.data.readers import tables, whatsapp
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.histories import ChatHistory
from lowmem_ui.data.readers.json_rows import json_rows
from lowmem_ui.data.readers.rows import Rows
from lowmem_ui.errors import InputError

_SAMPLE_CHARACTERS = 2**17
_LOOKS_LIKE_JSON = re.compile(r'[\s\ufeff]*(```\w*\s*)?(\[\s*)*\{\s*"[^"\n]*"\s*:')
_KINDS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "table"),
    **dict.fromkeys([".md", ".markdown"], "text"),
}


def read(file: DataFile, stream: IO[bytes]) -> Rows:
    encoding, is_ascii = _encoding(file)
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
            for spot, row in json_rows(file.name, text, file.findings):
                yield from _history(file, row) if isinstance(row, ChatHistory) else [(spot, row)]
        elif not file.recipe.read_as and (phone := whatsapp.phone_of(sample)):
            yield from _history(file, whatsapp.history_of(file.name, phone, text))
        elif kind == "table":
            cells = tables.delimited_cells(file.name, text, dialect)
            yield from tables.table_rows(file.name, cells, "line", file.named, file.findings)
        else:
            yield "the text", text.read()
    except UnicodeError:
        raise InputError(
            f"{file.name} is not all in {encoding}. Save it again as UTF-8, or name its encoding with --encoding.",
            setting="encoding",
        ) from None


def _encoding(file: DataFile) -> tuple[str, bool]:
    """Return the file's encoding, and whether the file is pure ASCII, in which case the encoding is not reported."""
    content = file.path.read_bytes()
    encoding = file.recipe.encoding or _encoding_of(content)
    if encoding is None:
        raise InputError(
            f"{file.name} does not hold text. Save it as UTF-8, or name its encoding with --encoding.",
            setting="encoding",
        )
    if not (file.recipe.encoding or content.isascii() or encoding.lower().startswith("utf")):
        sentence = f"Read {{}} as {encoding}, which is a guess. If letters look wrong, name another with --encoding."
        file.findings.add(sentence, file.name, "file")
    return encoding, content.isascii()


def _kind(file: DataFile, sample: str) -> tuple[str, tables.Dialect]:
    dialect = tables.find_dialect(sample, file.named)
    by_name = _KINDS.get(file.path.suffix.lower())
    if file.recipe.read_as or by_name == "text":
        return file.recipe.read_as or "text", dialect
    if _LOOKS_LIKE_JSON.match(sample):
        return "json", dialect
    return by_name or ("table" if dialect.is_surely_a_table or len(file.named) > 1 else "text"), dialect


def _history(file: DataFile, history: ChatHistory) -> Rows:
    file.description, file.speakers = f"a {history.messenger} history", history.speakers()
    if file.recipe.speaker:
        chats = list(history.chats(file.recipe.speaker, file.name, file.findings))
        yield from file.counting(iter(chats), len(chats))


def _encoding_of(content: bytes) -> str | None:
    encoding: str | None = chardet.detect(content, max_bytes=max(len(content), 1), prefer_superset=True)["encoding"]
    return encoding
