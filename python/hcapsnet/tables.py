"""Read tables as people and spreadsheets save them, and write CSV whose text stays text."""

from __future__ import annotations

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

from charset_normalizer import from_bytes

from hcapsnet.errors import UsageError

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_DELIMITERS = ",;\t|"
# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_KEPT_AS_TEXT = re.compile(
    r"\s*[=+\-@].*|[\t\r'].*|[\d\s.,:/%$-]*\d(e[+-]?\d+|[.%])?|true|false", re.I | re.S
)


class Row(NamedTuple):
    line: int
    cells: tuple[str, ...]


class Table(NamedTuple):
    """Lower-case column names, and rows of exactly that many cells, all of them text."""

    header: tuple[str, ...]
    rows: list[Row]


def clean_name(text: str) -> str:
    """One spelling for names that look alike: composed accents, single plain spaces."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "").split())


def read_table(path: Path) -> Table:
    """Read a comma, semicolon or tab separated file, leaving out titles and empty rows."""
    text = _read_text(path)
    rows = max((_parse(text, delimiter) for delimiter in _DELIMITERS), key=_rows_of_usual_width)
    if not rows:
        raise UsageError(f"{path} is empty")
    width = _usual_width(rows)
    start = next(i for i, row in enumerate(rows) if len(row.cells) >= width)
    header = tuple(clean_name(cell).lower() for cell in rows[start].cells)
    body = [
        Row(line, cells + ("",) * (len(header) - len(cells)))
        for line, cells in rows[start + 1 :]
        if tuple(cell.lower() for cell in cells) != header
    ]
    return Table(header, body)


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    return str(from_bytes(raw, cp_isolation=_ENCODINGS, threshold=1.0).best())


def _parse(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = []
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(Row(reader.line_num, tuple(cells)))
    return rows


def _usual_width(rows: list[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _rows_of_usual_width(rows: list[Row]) -> int:
    return sum(len(row.cells) > 1 for row in rows)


def write_csv(stream: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write CSV in which every `str` cell stays text when a spreadsheet opens it.

    Text that would be run (`=1+1`) or converted (`007`) gets a leading apostrophe. Pass numbers as
    numbers, and None for an empty cell.
    """
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_keep_as_text, header))
    writer.writerows(map(_keep_as_text, row) for row in rows)


def _keep_as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _NOT_KEPT_AS_TEXT.fullmatch(cell) else cell


def select_levels(path: Path, table: Table, levels: Sequence[str] | None) -> Table:
    """Keep the columns that are levels (all by default), with their cells as class names."""
    wanted = [clean_name(level).lower() for level in levels] if levels else list(table.header)
    for level in wanted:
        if level not in table.header:
            raise UsageError(f"{path} has no column {level!r}; its columns are {', '.join(table.header)}")
    columns = [table.header.index(level) for level in wanted]
    rows = [Row(line, tuple(clean_name(cells[column]) for column in columns)) for line, cells in table.rows]
    return Table(tuple(wanted), rows)
