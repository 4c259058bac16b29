"""The rows of a text file or a workbook, before any of them is taken for a header."""

from __future__ import annotations

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from hcapsnet.errors import UsageError
from hcapsnet.formatting import some_of
from hcapsnet.tables.options import TableOptions

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Offered any second code page, the detector takes some short Windows-1252 tables for it.
_ENCODINGS = (*_UNICODE, "cp1252")
# Markdown's rules and fences, and Excel's hint at the separator.
_MARKUP = re.compile(r"[-=:]{6,}|```\w*|sep=.?")
_DELIMITERS = ",;\t|"
# Parsed as a last row unless a quote is left open. The csv module's strict mode would tell that too,
# but it also refuses a space after a closing quote.
_END_MARK = "\x03"


class Row(NamedTuple):
    line: int
    cells: tuple[str, ...]
    is_spaced: bool = False  # with a space after the delimiter, as in a sentence


def read_rows(path: Path, options: TableOptions) -> tuple[list[Row], tuple[str, ...]]:
    """The rows that hold anything, less their trailing empty cells, and any note on the encoding."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        return _workbook_rows(path, raw, options.sheet), ()

    text, notes = _decode(path, raw, options.encoding)
    lines = text.split("\n")
    delimiter = _choose_delimiter(text, options.lineage_separator)
    rows = _parse(path, text, delimiter)
    if all(len(row.cells) == 1 for row in rows):
        _refuse_outline(path, [lines[row.line - 1] for row in rows])
    return [row._replace(is_spaced=f"{delimiter} " in lines[row.line - 1]) for row in rows], notes


def _decode(path: Path, raw: bytes, encoding: str | None) -> tuple[str, tuple[str, ...]]:
    import chardet

    # In lower case, or a table that starts with BMW or MZ is taken for a bitmap or a program.
    used = encoding or chardet.detect(
        raw.lower(), max_bytes=len(raw) + 1, include_encodings=_ENCODINGS, prefer_superset=True
    ).get("encoding")
    advice = "Save it as 'CSV UTF-8', or name its encoding with --encoding. A workbook must end in .xlsx"
    if used is None:
        raise UsageError(f"{path} does not look like text. {advice}")
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), used).read()
    except UnicodeError as error:
        raise UsageError(f"{path} is not {used} text. {advice}") from error
    # Joined files hold byte-order marks in the middle, and old programs pad the end.
    text = text.replace("\ufeff", "").rstrip("\x00\x1a")
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise UsageError(f"{path}, line {line} holds a NUL character, read as {used}. {advice}")
    if encoding or used.lower().startswith("utf") or text.isascii():
        return text, ()
    words = dict.fromkeys(word for word in re.split(r'[\s,;|/"]', text) if not word.isascii())
    return text, (
        f"{path.name} is not Unicode, and was read as {used}: {some_of(words)}. "
        "If that is garbled, name its encoding, as in --encoding cp1251 or --encoding gbk.",
    )


def _choose_delimiter(text: str, lineage_separator: str | None) -> str:
    """The one on the most lines; a file of one column gets the comma, so that quotes still work."""
    lines = [line for line in re.sub(r'"[^"]*"', '""', text).split("\n") if line.strip()]
    candidates = [delimiter for delimiter in _DELIMITERS if delimiter != (lineage_separator or "").strip()]
    best = max(candidates, key=lambda delimiter: sum(delimiter in line for line in lines))
    is_common = 2 * sum(best in line for line in lines) >= len(lines)
    return best if is_common or best in lines[0] else candidates[0]


def _parse(path: Path, text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(f"{text}\n{_END_MARK}"), delimiter=delimiter, skipinitialspace=True)
    rows = []
    line = 1
    try:
        for cells in reader:
            rows.append(_row(line, cells))
            line = reader.line_num + 1
    except csv.Error:  # An open quote ran into the limit on a cell's length.
        rows.append(Row(line, ()))
    if rows[-1].cells != (_END_MARK,):
        raise UsageError(f'{path}, line {rows[-1].line}: a quotation mark (") is never closed')
    return [row for row in rows[:-1] if row.cells and not _MARKUP.fullmatch("".join(row.cells))]


def _refuse_outline(path: Path, lines: list[str]) -> None:
    if 2 <= sum(line.startswith(("  ", "\t")) for line in lines) >= len(lines) / 2 and lines[1][0].strip():
        raise UsageError(
            f"{path} is an indented list. Give each level a column, or write each class with its "
            "ancestors, as in animal > bird > robin"
        )


def _workbook_rows(path: Path, raw: bytes, name: str | None) -> list[Row]:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(raw))
        visible = [about.name for about in book.sheets_metadata if about.visible == SheetVisibleEnum.Visible]
        names = [name] if name in book.sheet_names else visible
        sheets = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.start is not None]
    except CalamineError as error:
        raise UsageError(f"{path} is damaged, has a password or is not a workbook: {error}") from error
    if len(sheets) > 1:
        choices = some_of([repr(sheet.name) for sheet in sheets])
        raise UsageError(f"{path} has several sheets. Choose one of {choices} with --sheet")
    if not sheets:
        return []

    grid = [list(map(_as_text, cells)) for cells in sheets[0].to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheets[0].merged_cell_ranges or ():
        for cells in grid[top + 1 : bottom + 1]:
            cells[left : left + 1] = grid[top][left : left + 1]
    return [row for line, cells in enumerate(grid, 1) if (row := _row(line, cells)).cells]


def _as_text(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _row(line: int, raw: list[str]) -> Row:
    cells = [cell.strip() for cell in raw]
    while cells and not cells[-1]:
        cells.pop()
    return Row(line, tuple(cells))
