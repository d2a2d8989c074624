"""From a user's file to rows."""

from typing import NamedTuple


class Reader(NamedTuple):
    # The module with `read(file, stream)`. It is imported only when needed, since its library may be large.
    module: str
    suffixes: tuple[str, ...]
    signatures: tuple[bytes, ...] = ()  # Leading bytes that identify such a file, whatever its name.


# A file is read by the first reader that matches it, or by the last one if none does.
READERS = (
    Reader("books", (".epub",)),
    Reader("workbooks", (".xlsx",), (b"PK\x03\x04",)),
    Reader("parquet", (".parquet",), (b"PAR1",)),
    Reader("texts", (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".tab", ".txt", ".text", ".md", ".markdown")),
)
SUFFIXES = tuple(suffix for reader in reversed(READERS) for suffix in reader.suffixes)
