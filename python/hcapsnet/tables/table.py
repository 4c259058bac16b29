"""A table's header and body, as people and spreadsheets save them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hcapsnet.errors import UsageError
from hcapsnet.tables.names import clean_name, column_name, column_title, default_level_names
from hcapsnet.tables.options import TableOptions
from hcapsnet.tables.rows import Row, read_rows
from hcapsnet.tables.surroundings import find_header, is_repeated_header, without_totals
from hcapsnet.tables.workbooks import BINARY_SUFFIXES


class Table(NamedTuple):
    """Lower-case column names, and at least one row of as many cells, all of them text."""

    path: Path
    header: tuple[str, ...]
    rows: list[Row]
    notes: tuple[str, ...]  # a sentence for each choice that the file left in doubt
    titles: Mapping[str, str]  # each column's name as the user spells it; empty if there is no header

    def level_names(self) -> tuple[str, ...]:
        """The columns' names as levels."""
        titles = tuple(self.titles.get(name, name) for name in self.header)
        return titles if self.titles else default_level_names(len(titles))

    def column(self, name: str) -> list[str]:
        """The cells under a name, which must head exactly one column."""
        if name not in self.header:
            raise UsageError(f"{self.path} has no column {name!r}; its columns are {', '.join(self.header)}")
        if self.header.count(name) > 1:
            raise UsageError(f"{self.path} has more than one column {name!r}; give each its own name")
        index = self.header.index(name)
        return [row.cells[index] for row in self.rows]

    def class_names(self, columns: Sequence[str]) -> Table:
        """These columns alone, with every cell as `clean_name` spells it."""
        header = tuple(dict.fromkeys(map(column_name, columns)))
        return self.with_cells(header, zip(*(map(clean_name, self.column(n)) for n in header), strict=True))

    def with_cells(self, header: Sequence[str], cells: Iterable[Sequence[str]]) -> Table:
        """Other cells for the same lines, padded to the header's width."""
        rows = [_padded(row.line, new, len(header)) for row, new in zip(self.rows, cells, strict=True)]
        return self._replace(header=tuple(header), rows=rows)

    def noting(self, note: str) -> Table:
        return self._replace(notes=(*self.notes, f"{self.path.name}: {note}."))


def read_table(path: Path, options: TableOptions) -> Table:
    """Read a delimited text file or a workbook, leaving out titles, totals, empty rows and row numbers."""
    rows, encoding_notes = read_rows(path, options)
    if not rows:
        raise UsageError(f"{path} is empty")
    top, below, header_notes = find_header(path, rows, options)
    header = tuple(map(column_name, top.cells))
    body, body_notes = without_totals(path, [row for row in below if not is_repeated_header(row.cells, top)])
    _check_shape(path, top, body)

    body = [_padded(line, cells, len(header)) for line, cells, _ in body]
    named = [index for index, name in enumerate(header) if name]
    for index in sorted(set(range(len(header))) - set(named)):
        if not _is_filler([row.cells[index] for row in body]):
            raise UsageError(f"{path}, line {top.line}: column {index + 1} has no name")
    if path.suffix.lower() in BINARY_SUFFIXES and not options.literal:
        for line in (line for line, cells, _ in body if not all(cells[index] for index in named)):
            raise UsageError(
                f"{path}, line {line} has a cell that is empty or holds an error such as #N/A, and in this "
                "format they look alike. Save the workbook as .xlsx, or pass --literal if the cell is empty"
            )
    missing = {word.strip() for word in options.missing or ()}
    body = [
        Row(line, tuple("" if cells[n] in missing else cells[n] for n in named)) for line, cells, _ in body
    ]
    titles = dict(zip(header, map(column_title, top.cells), strict=True)) if top.line else {}
    notes = encoding_notes + header_notes + body_notes
    return Table(path, tuple(header[n] for n in named), body, notes, titles)


def _padded(line: int, cells: Sequence[str], width: int) -> Row:
    return Row(line, (*cells, *[""] * (width - len(cells))))


def _check_shape(path: Path, header: Row, body: list[Row]) -> None:
    if not body:
        raise UsageError(f"{path} has no rows below its header (line {header.line})")
    for line, cells, _ in body:
        if len(cells) > len(header.cells):
            raise UsageError(
                f"{path}, line {line}: {len(cells)} cells, but the header (line {header.line}) has "
                f"{len(header.cells)}. Name every column, and quote any name that holds the separator"
            )


def _is_filler(cells: list[str]) -> bool:
    """Whether a column is empty, or numbers the rows as pandas and R do."""
    return not any(cells) or (all(map(str.isdigit, cells)) and len(set(cells)) == len(cells))
