"""The rows of a Parquet file, a batch at a time."""

import itertools
from collections.abc import Iterator
from typing import IO, Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from lowmem_ui.data import limits
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.rows import Rows
from lowmem_ui.errors import InputError

_BATCH_BYTES, _MOST_BATCH_ROWS = 2**25, 256
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12, "BYTE_ARRAY": 4}
_STREAMING = {"buffer_size": 2**20, "pre_buffer": False}


def read(file: DataFile, stream: IO[bytes]) -> Rows:
    file.description = "Parquet"
    try:
        table = pyarrow.parquet.ParquetFile(stream, **_STREAMING)
        num_bytes, num_rows = unpacked_bytes(stream), table.metadata.num_rows
        limits.require_size(f"{file.name}, as far as it was unpacked,", num_bytes)
        limits.require_part_size(f"A row of {file.name}", row_bytes := num_bytes // max(num_rows, 1))
        batches = table.iter_batches(_batch_rows(row_bytes))
        rows = (row for batch in batches for row in batch.to_pylist())
        numbered = ((f"row {n}", {key: _without_nulls(row[key]) for key in row}) for n, row in enumerate(rows, 1))
        yield from file.counting(numbered, num_rows)
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{file.name} has rows that are too large for the free RAM. Leave them out.") from None
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError):
        raise InputError(f"{file.name} is damaged, or is not a Parquet file. Download it again.") from None


def unpacked_bytes(stream: IO[bytes]) -> int:
    """Measure the file's values, and stop once they are past the limit.

    The sizes that a file states count a repeated value once, so a few hundred bytes can stand for gigabytes.
    """
    plain = pyarrow.parquet.ParquetFile(stream, **_STREAMING)
    groups = [plain.metadata.row_group(number) for number in range(plain.num_row_groups)]
    if (stated := sum(group.total_byte_size for group in groups)) > limits.FILE_BYTES:
        return int(stated)
    columns = [plain.schema.column(number) for number in range(plain.metadata.num_columns)]
    texts = [number for number, column in enumerate(columns) if column.physical_type == "BYTE_ARRAY"]
    coded = pyarrow.parquet.ParquetFile(stream, metadata=plain.metadata, read_dictionary=texts, **_STREAMING)
    total = sum(
        group.column(number).num_values * _VALUE_BYTES.get(column.physical_type, column.length)
        for group in groups
        for number, column in enumerate(columns)
    )
    for group, number in itertools.product(range(len(groups)), texts):
        for num_bytes in _text_sizes(plain, coded, group, number):
            if (total := total + num_bytes) > limits.FILE_BYTES:
                return int(total)
    return int(total)


def _text_sizes(plain: Any, coded: Any, group: int, column: int) -> Iterator[int]:
    """Yield the sizes of one column's texts in one row group, a batch at a time. `coded` keeps repeats as indices."""
    chunk = plain.metadata.row_group(group).column(column)

    def arrays(table: Any, num_rows: int) -> Iterator[Any]:
        batches = table.iter_batches(num_rows, [group], [chunk.path_in_schema], use_threads=False)
        return (leaf for batch in batches for array in batch.columns for leaf in _leaves(array))

    if "DELTA_BYTE_ARRAY" in chunk.encodings:  # Each value may repeat the one before, and none is kept as an index.
        found = arrays(plain, max(_batch_rows(chunk.total_uncompressed_size), 4))
    elif not chunk.has_dictionary_page or "DELTA_LENGTH_BYTE_ARRAY" in chunk.encodings:
        yield chunk.total_uncompressed_size
        return
    elif chunk.total_uncompressed_size <= _BATCH_BYTES:
        found = arrays(coded, 2**16)
    else:  # As indices, every batch would carry all the values before it. The first carries those that can repeat.
        longest = pyarrow.compute.max(_lengths(next(arrays(coded, 1)).dictionary)).as_py()
        found = arrays(plain, _batch_rows(longest or 0))
    for array in found:
        yield pyarrow.compute.sum(_lengths(array)).as_py() or 0


def _leaves(array: Any) -> Iterator[Any]:
    """Yield the arrays of plain values that are inside lists, maps and structures."""
    if isinstance(array, pyarrow.ExtensionArray):
        yield from _leaves(array.storage)
    elif pyarrow.types.is_struct(array.type):
        for field in array.flatten():
            yield from _leaves(field)
    else:
        yield from _leaves(array.values) if pyarrow.types.is_nested(array.type) else [array]


def _lengths(array: Any) -> Any:
    if pyarrow.types.is_dictionary(array.type):
        return _lengths(array.dictionary).take(array.indices)
    if pyarrow.types.is_decimal(array.type):
        return pyarrow.array([array.nbytes])
    return pyarrow.compute.binary_length(array.cast(pyarrow.large_binary()))


def _batch_rows(row_bytes: int) -> int:
    return max(1, min(_BATCH_BYTES // max(row_bytes, 1), _MOST_BATCH_ROWS))


def _without_nulls(value: Any) -> Any:
    """Remove null fields from a value, at any depth.

    Parquet gives every row the fields of all rows, so a tool call would otherwise get the other tools' arguments.
    """
    if isinstance(value, dict):
        return {name: _without_nulls(part) for name, part in value.items() if part is not None}
    return [_without_nulls(part) for part in value] if isinstance(value, list) else value
