"""The cells of a workbook, as its spreadsheet program shows them.

calamine reads every format quickly, but gives an error such as #N/A as an empty cell, 007 as 7, and no
merged cells of an .ods file. Those few cells are looked up in the file a second time.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from zipfile import ZipFile

from hcapsnet.errors import UsageError
from hcapsnet.formatting import some_of
from hcapsnet.tables.options import TableOptions

BINARY_SUFFIXES = (".xls", ".xlsb")  # in which they cannot be looked up
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".ods", *BINARY_SUFFIXES)
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ERROR_OR_PADDED = re.compile(r"#[A-Z/0]+[!?]?|Err:\d+|0\d+")

_Cells = Iterator[tuple[int, int, str]]  # row and column from 0, and the text


def read_sheet(path: Path, raw: bytes, options: TableOptions) -> list[list[str]]:
    """The rows of the one sheet that holds anything, or of `options.sheet`. A merged cell fills its rows."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(raw))
        visible = [about.name for about in book.sheets_metadata if about.visible == SheetVisibleEnum.Visible]
        names = [options.sheet] if options.sheet in book.sheet_names else visible
        sheets = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.start is not None]
    except CalamineError as error:
        raise UsageError(f"{path} is damaged, has a password or is not a workbook: {error}") from error
    if len(sheets) != 1:
        choices = some_of([repr(sheet.name) for sheet in sheets])
        raise UsageError(
            f"{path} has several sheets. Choose one of {choices} with --sheet"
            if sheets
            else f"{path} is empty"
        )

    grid = [
        [str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell) for cell in cells]
        for cells in sheets[0].to_python(skip_empty_area=False)
    ]
    shown = {".xlsx": _shown_in_xlsx, ".xlsm": _shown_in_xlsx, ".ods": _shown_in_ods}.get(path.suffix.lower())
    for row, column, text in shown(raw, sheets[0].name) if shown and not options.literal else ():
        if row < len(grid):
            grid[row] += [""] * (column - len(grid[row]))
            grid[row][column : column + 1] = [text]
    for (top, left), (bottom, _) in () if shown is _shown_in_ods else sheets[0].merged_cell_ranges or ():
        for cells in grid[top + 1 : bottom + 1]:
            cells[left : left + 1] = grid[top][left : left + 1]
    return grid


def _shown_in_xlsx(raw: bytes, name: str) -> _Cells:
    from openpyxl import load_workbook

    sheet = load_workbook(io.BytesIO(raw), read_only=True, data_only=True)[name]
    sheet.reset_dimensions()  # Some programs store a wrong size.
    for cell in (cell for cells in sheet.iter_rows() for cell in cells):
        if cell.data_type == "e" or (type(cell.value) is int and re.fullmatch("00+", cell.number_format)):
            width = 0 if cell.data_type == "e" else len(cell.number_format)
            yield cell.row - 1, cell.column - 1, str(cell.value).zfill(width)


def _shown_in_ods(raw: bytes, name: str) -> _Cells:
    content = ElementTree.fromstring(ZipFile(io.BytesIO(raw)).read("content.xml"))
    sheet = next(table for table in content.iter(f"{_ODS}table") if table.get(f"{_ODS}name") == name)
    top = 0
    for row in sheet.iter(f"{_ODS}table-row"):
        left, height = 0, int(row.get(f"{_ODS}number-rows-repeated", 1))
        for cell in row:
            text = " ".join("".join(line.itertext()) for line in cell.findall("{*}p"))
            width, span = (
                int(cell.get(f"{_ODS}number-{n}", 1)) for n in ("columns-repeated", "rows-spanned")
            )
            if span > 1 or _ERROR_OR_PADDED.fullmatch(text):
                yield from ((top + y, left + x, text) for y in range(height + span - 1) for x in range(width))
            left += width
        top += height
