"""The cells of an Excel workbook, as the sheet shows them."""

import contextlib
import datetime
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from lowmem_ui.data.findings import Findings
from lowmem_ui.data.readers import archives, tables, workbook_compat
from lowmem_ui.data.readers.column_names import Named, count_known, plain
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.rows import Rows
from lowmem_ui.data.readers.tables import Cells
from lowmem_ui.errors import InputError

_PLAIN_NUMBER = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%)?")
_ROW_END, _VALUE = re.compile(rb"</(?:\w+:)?row>"), re.compile(rb"<(?:\w+:)?[vt](?: [^<>/]*)?>[^<]")


def read(file: DataFile, stream: IO[bytes]) -> Rows:
    sheet = open_sheet(file.name, stream, file.recipe.sheet, file.named, file.findings)
    file.description = f'an Excel workbook, sheet "{sheet.title}"'
    rows = tables.table_rows(file.name, sheet_cells(file.name, sheet), "row", file.named, file.findings)
    with _refusing_damage(file.name):
        num_rows = _count_filled_rows(sheet)
    yield from file.counting(rows, num_rows - 1)


def unpacked_bytes(stream: IO[bytes]) -> int:
    return archives.bytes_of(stream, (".xml",))


def open_sheet(name: str, file: IO[bytes], wanted: str | None, named: Named, findings: Findings) -> Any:
    with _refusing_damage(name), warnings.catch_warnings(action="ignore"):
        archives.open_within_limit(name, file)
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
    tops = {sheet: [row for _, row in islice(sheet_cells(name, sheet), 40)] for sheet in workbook.worksheets}
    filled = [sheet for sheet, rows in tops.items() if rows]
    if wanted:
        sheets = [sheet for sheet in filled if plain(sheet.title) == plain(wanted)]
    else:
        visible = [sheet for sheet in filled if sheet.sheet_state == "visible"]
        known = [sheet for sheet in visible if any(count_known(row, named) > 1 for row in tops[sheet])]
        wide = [sheet for sheet in visible if sum(sum(map(bool, row)) > 1 for row in tops[sheet]) > 1]
        sheets = known or wide or visible or workbook.worksheets[:1]
    if len(sheets) != 1:
        titles = ", ".join(f'"{sheet.title}"' for sheet in sheets or filled)
        raise InputError(f"{name} has the sheets {titles}. Choose one with --sheet.", setting="sheet")
    if len(filled) > 1:
        findings.remark(f'{name}: only the sheet "{sheets[0].title}" is read. Choose another with --sheet.')
    return sheets[0]


def sheet_cells(name: str, sheet: Any) -> Iterator[tuple[int, Cells]]:
    """Yield the number and the cells of each row that has any, up to its last filled cell."""
    with _refusing_damage(name):
        for number, cells in workbook_compat.filled_cells(sheet):
            if shown := {cell.column: text for cell in cells if (text := _shown(cell))}:
                yield number, [shown.get(column, "") for column in range(1, max(shown) + 1)]


def _count_filled_rows(sheet: Any) -> int:
    """Count the rows that have a value, by a search of the sheet's XML that is far quicker than reading its cells.

    The size that a sheet states may be missing or wrong, and it includes cells that are only formatted.
    """
    count, is_filled, rest = 0, False, b""
    with workbook_compat.xml_of(sheet) as source:
        while chunk := source.read(2**20):
            *rows, rest = _ROW_END.split(rest + chunk)
            for row in rows:
                count, is_filled = count + bool(is_filled or _VALUE.search(row)), False
            is_filled, rest = is_filled or bool(_VALUE.search(rest)), rest[-100:]
    return count


@contextlib.contextmanager
def _refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception:  # A file that is not a workbook can raise many kinds of error.
        raise InputError(
            f"{name} is damaged, has a password, or is not an Excel workbook. Save it again as .xlsx or .csv."
        ) from None


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        return str(unescape(value)).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float) and (style := _PLAIN_NUMBER.fullmatch(cell.number_format or "")):
        grouped, whole, decimals, percent = style.groups("")
        width = len(whole) + bool(decimals) + len(decimals)
        return f"{value * (100 if percent else 1):0{width}{',' * bool(grouped)}.{len(decimals)}f}{percent}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)
