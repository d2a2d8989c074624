"""The private parts of openpyxl that are used.

Its public rows trust the size that a sheet states, and fill in every empty row and cell up to the last formatted one.
"""

from collections.abc import Iterator
from typing import IO, Any

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._reader import WorkSheetParser


def xml_of(sheet: Any) -> IO[bytes]:
    source: IO[bytes] = sheet._get_source()
    return source


def filled_cells(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """Yield the number of each row that a read-only sheet stores, and those of its cells that have a value."""
    book = sheet.parent
    formats = {"date_formats": book._date_formats, "timedelta_formats": book._timedelta_formats}
    with xml_of(sheet) as source:
        parser = WorkSheetParser(source, sheet._shared_strings, data_only=True, epoch=book.epoch, **formats)
        for number, cells in parser.parse():
            parser.row_dimensions.clear()  # It would keep the height of every row.
            yield number, [ReadOnlyCell(sheet, **cell) for cell in cells if cell["value"] is not None]
