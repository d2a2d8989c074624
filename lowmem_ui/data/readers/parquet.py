"""The rows of a Parquet file, a batch at a time."""

from typing import IO, Any

import pyarrow
import pyarrow.parquet

from lowmem_ui.data import limits
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.rows import Rows
from lowmem_ui.errors import InputError


def read(file: DataFile, stream: IO[bytes]) -> Rows:
    file.description = "Parquet"
    try:
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        limits.require_size(f"{file.name}, unpacked,", sum(group.total_byte_size for group in groups))
        rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
        numbered = ((f"row {n}", {key: _without_nulls(row[key]) for key in row}) for n, row in enumerate(rows, 1))
        yield from file.counting(numbered, table.metadata.num_rows)
    except pyarrow.ArrowException:
        raise InputError(f"{file.name} is damaged, or is not a Parquet file. Download it again.") from None


def _without_nulls(value: Any) -> Any:
    """Remove null fields from a value, at any depth.

    Parquet gives every row the fields of all rows, so a tool call would otherwise get the other tools' arguments.
    """
    if isinstance(value, dict):
        return {name: _without_nulls(part) for name, part in value.items() if part is not None}
    return [_without_nulls(part) for part in value] if isinstance(value, list) else value
