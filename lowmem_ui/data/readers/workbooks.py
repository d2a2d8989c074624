"""The cells of an Excel workbook, as the sheet shows them."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from lowmem_ui.data import limits
from lowmem_ui.data.findings import Findings
from lowmem_ui.data.readers import tables
from lowmem_ui.data.readers.column_names import Named, count_known, plain
from lowmem_ui.data.readers.data_file import DataFile
from lowmem_ui.data.readers.rows import Rows
from lowmem_ui.data.readers.tables import Cells
from lowmem_ui.errors import InputError

_PLAIN_NUMBER = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%)?")


def read(file: DataFile, stream: IO[bytes]) -> Rows:
    sheet = open_sheet(file.name, stream, file.recipe.sheet, file.named, file.findings)
    file.description = f'an Excel workbook, sheet "{sheet.title}"'
    cells = sheet_cells(sheet)
    rows = tables.table_rows(file.name, cells, "row", file.named, file.findings)
    yield from file.counting(rows, sheet.max_row or 1)


def open_sheet(name: str, file: IO[bytes], wanted: str | None, named: Named, findings: Findings) -> Any:
    try:
        limits.require_size(f"{name}, unpacked,", sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()))
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
    except InputError:
        raise
    except Exception:  # A file that is not a workbook can raise many kinds of error.
        raise InputError(f"{name} is damaged, or is not an Excel workbook. Save it again as .xlsx or .csv.") from None
    tops = {sheet: [row for _, row in islice(sheet_cells(sheet), 40) if any(row)] for sheet in workbook.worksheets}
    filled = [sheet for sheet, rows in tops.items() if rows]
    if wanted:
        sheets = [sheet for sheet in filled if plain(sheet.title) == plain(wanted)]
    else:
        visible = [sheet for sheet in filled if sheet.sheet_state == "visible"]
        known = [sheet for sheet in visible if any(count_known(row, named) > 1 for row in tops[sheet])]
        sheets = known or visible or workbook.worksheets[:1]
    if len(sheets) != 1:
        titles = ", ".join(f'"{sheet.title}"' for sheet in sheets or filled)
        raise InputError(f"{name} has the sheets {titles}. Choose one with --sheet.", setting="sheet")
    if len(filled) > 1:
        findings.remark(f'{name}: only the sheet "{sheets[0].title}" is read. Choose another with --sheet.')
    return sheets[0]


def sheet_cells(sheet: Any) -> Iterator[tuple[int, Cells]]:
    if sheet.max_column in (None, 1):  # Some programs state the sheet's size wrongly.
        sheet.reset_dimensions()
    return enumerate(([_shown(cell) for cell in row] for row in sheet.iter_rows()), 1)


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str):
        return str(unescape(value or "")).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float) and (style := _PLAIN_NUMBER.fullmatch(cell.number_format or "")):
        grouped, whole, decimals, percent = style.groups("")
        width = len(whole) + bool(decimals) + len(decimals)
        return f"{value * (100 if percent else 1):0{width}{',' * bool(grouped)}.{len(decimals)}f}{percent}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)
