"""The rows of a text file or a workbook, before any of them is taken for a header."""

import csv
import io
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hcapsnet.errors import UsageError
from hcapsnet.formatting import some_of
from hcapsnet.tables.names import IMAGE_NAME
from hcapsnet.tables.options import TableOptions
from hcapsnet.tables.workbooks import WORKBOOK_SUFFIXES, read_sheet

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Not the Vietnamese 1258, for which the detector mistakes many Western European tables.
_WINDOWS = tuple(f"cp{page}" for page in (874, 932, 936, 949, 950, *range(1250, 1258)))
# Markdown's rules and fences, and Excel's hint at the separator.
_MARKUP = re.compile(r"[-=:]{6,}|```\w*|sep=.?")
_DELIMITERS = ",;\t|"
# Parsed as a last row unless a quote is left open. The csv module's strict mode would tell that too,
# but it also refuses a space after a closing quote.
_END_MARK = "\x03"
_IMAGE_AND_LABEL = re.compile(rf"({IMAGE_NAME.pattern}) +(.+)", re.IGNORECASE)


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
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        grid = read_sheet(path, raw, options)
        return [row for line, cells in enumerate(grid, 1) if (row := _row(line, cells)).cells], ()

    text, encoding = _decode(path, raw, options)
    lines = text.split("\n")
    delimiter = _choose_delimiter(text, options.lineage_separator)
    rows = _parse(path, text, delimiter)
    if rows and all(len(row.cells) == 1 for row in rows):
        _refuse_outline(path, [lines[row.line - 1] for row in rows])
        if _IMAGE_AND_LABEL.fullmatch(rows[-1].cells[0]):
            rows = [Row(line, _split_at_space(cells[0])) for line, cells, _ in rows]
    rows = [row._replace(is_spaced=f"{delimiter} " in lines[row.line - 1]) for row in rows]
    if options.encoding or encoding.lower().startswith("utf") or text.isascii():
        return rows, ()
    words = dict.fromkeys(cell for row in rows for cell in row.cells if not cell.isascii())
    return rows, (
        f"{path.name} is not Unicode, and was read as {encoding}: {some_of(words)}. "
        "If that is garbled, name its encoding, as in --encoding cp1251 or --encoding gbk.",
    )


def _decode(path: Path, raw: bytes, options: TableOptions) -> tuple[str, str]:
    from chardet import detect

    candidates = _UNICODE + (("cp1252",) if options.literal else _WINDOWS)
    used = options.encoding or detect(raw, max_bytes=len(raw) + 1, include_encodings=candidates)["encoding"]
    if used:
        with suppress(UnicodeError):
            return io.TextIOWrapper(io.BytesIO(raw), used).read(), used
    raise UsageError(
        f"{path} is not {used or 'plain'} text. Save it as 'CSV UTF-8', or name its encoding with "
        "--encoding. A workbook must end in .xlsx"
    )


def _choose_delimiter(text: str, lineage_separator: str | None) -> str:
    """The one on the most lines; a file of one column gets the comma, so that quotes still work."""
    lines = [line for line in re.sub(r'"[^"]*"', '""', text).split("\n") if line.strip()]
    candidates = [delimiter for delimiter in _DELIMITERS if delimiter != (lineage_separator or "").strip()]
    best = max(candidates, key=lambda delimiter: sum(delimiter in line for line in lines))
    is_common = 2 * sum(best in line for line in lines) >= len(lines)
    return best if is_common or best in lines[0] else candidates[0]


def _parse(path: Path, text: str, delimiter: str) -> list[Row]:
    # Files that were joined together hold byte-order marks in the middle, and old programs pad the end.
    stream = io.StringIO(text.replace("\ufeff", "").rstrip("\x00\x1a") + f"\n{_END_MARK}")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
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


def _split_at_space(line: str) -> tuple[str, ...]:
    """Both the path and the label may hold spaces, so the extension marks the end of the path."""
    return found.groups() if (found := _IMAGE_AND_LABEL.fullmatch(line)) else tuple(line.split())


def _row(line: int, raw: list[str]) -> Row:
    cells = [cell.strip() for cell in raw]
    while cells and not cells[-1]:
        cells.pop()
    return Row(line, tuple(cells))
