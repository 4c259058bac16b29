"""A table's header and body, as people and spreadsheets save them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hcapsnet.errors import UsageError
from hcapsnet.tables.names import clean_name, column_name
from hcapsnet.tables.options import TableOptions
from hcapsnet.tables.rows import Row, read_rows
from hcapsnet.tables.surroundings import find_header, without_totals


class Table(NamedTuple):
    """Lower-case column names, and at least one row of as many cells, all of them text."""

    path: Path
    header: tuple[str, ...]
    rows: list[Row]
    notes: tuple[str, ...] = ()  # a sentence for each choice that the file left in doubt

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


def read_table(path: Path, options: TableOptions | None = None) -> Table:
    """Read a delimited text file or a workbook, leaving out titles, totals, empty rows and row numbers."""
    options = options or TableOptions()
    rows, encoding_notes = read_rows(path, options)
    if not rows:
        raise UsageError(f"{path} is empty")
    place, header_notes = find_header(path, rows, options.header_line)
    top, *below = rows[place:]
    header = tuple(map(column_name, top.cells))
    # Files that were joined together repeat their header.
    spelt = [cell.lower() for cell in top.cells]
    body, body_notes = without_totals(
        path, [row for row in below if list(map(str.lower, row.cells)) != spelt]
    )
    _check_shape(path, top, body)
    if options.header_line is None:
        _refuse_data_as_header(path, top, body, rows[:place])

    body = [_padded(line, cells, len(header)) for line, cells, _ in body]
    named = [index for index, name in enumerate(header) if name]
    for index in sorted(set(range(len(header))) - set(named)):
        if not _is_filler([row.cells[index] for row in body]):
            raise UsageError(f"{path}, line {top.line}: column {index + 1} has no name")
    missing = {word.strip() for word in options.missing or ()}
    body = [
        Row(line, tuple("" if cells[n] in missing else cells[n] for n in named)) for line, cells, _ in body
    ]
    return Table(path, tuple(header[n] for n in named), body, encoding_notes + header_notes + body_notes)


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


def _refuse_data_as_header(path: Path, header: Row, body: list[Row], titles: list[Row]) -> None:
    for line, cells, _ in body:
        for cell, name in zip(cells, header.cells, strict=False):
            if cell and cell == name:
                lineages = (
                    f". If line {titles[-1].line} heads one column of lineages, pass --lineage-separator"
                    if titles and len(titles[-1].cells) == 1
                    else ""
                )
                raise UsageError(
                    f"{path}, line {header.line} looks like data, not a header: {cell!r} is also on line "
                    f"{line}. Add a row that names every column, or point to it with --header-line{lineages}"
                )


def _is_filler(cells: list[str]) -> bool:
    """Whether a column is empty, or numbers the rows as pandas and R do."""
    return not any(cells) or (all(map(str.isdigit, cells)) and len(set(cells)) == len(cells))
