"""From a user's file to rows."""

from typing import NamedTuple


class Reader(NamedTuple):
    module: str  # It has `read(file, stream)`. It is imported when a file needs it, since its library may be large.
    suffixes: tuple[str, ...]
    signatures: tuple[bytes, ...] = ()  # How such a file begins, whatever its name.


# The first that fits reads a file, and the last reads any that none fits.
READERS = (
    Reader("books", (".epub",)),
    Reader("workbooks", (".xlsx",), (b"PK\x03\x04",)),
    Reader("parquet", (".parquet",), (b"PAR1",)),
    Reader("texts", (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".tab", ".txt", ".text", ".md", ".markdown")),
)
SUFFIXES = tuple(suffix for reader in reversed(READERS) for suffix in reader.suffixes)
