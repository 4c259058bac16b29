"""From a hierarchy file, or a manifest's label columns, to a row of class names for each path."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from pathlib import Path

from hcapsnet.errors import UsageError
from hcapsnet.formatting import some_of
from hcapsnet.tables.level_columns import (
    advice_on_levels,
    doubts_about_nesting,
    doubts_about_order,
    likely_levels,
)
from hcapsnet.tables.lineages import split_lineages
from hcapsnet.tables.options import TableOptions
from hcapsnet.tables.parent_lists import (
    checked_for_parents,
    parent_column,
    paths_from_parents,
    refuse_repeated_names,
)
from hcapsnet.tables.table import Table, read_table

SETTLE_GAPS = (
    "Pass --empty-cells above if an empty cell repeats the one above it, as merged cells are saved, "
    "or --empty-cells skipped if the rank is skipped"
)
_LIKE_MISSING = frozenset(
    ["na", "n/a", "#n/a", "<na>", "nan", "null", "(null)", "\\n", "none", "nil", "-", "--", "–", "—", "?"]
)


def read_paths(path: Path, options: TableOptions) -> Table:
    """A hierarchy file as a column for each level, in which every row is a path from the top."""
    table = read_table(path, options)
    if parent := parent_column(table, options):
        return _noting_missing(paths_from_parents(table, parent, options))
    levels = _level_cells(table, table.header, options)
    levels = levels._replace(rows=[row for row in levels.rows if any(row.cells)])
    if not options.levels:
        levels = checked_for_parents(levels)
    levels = _settled(levels, doubts_about_order(levels), options)
    _refuse_gaps(levels)
    if options.repeated_names is None and (repeated := _repeated_names(levels)):
        advice = _advice_on_missing(name for name, _ in repeated) or advice_on_levels(levels)
        refuse_repeated_names(levels, repeated, f". Otherwise: {advice}")
    return _noting_missing(levels)


def label_paths(table: Table, columns: Sequence[str], options: TableOptions) -> Table:
    """The columns of a manifest that spell out its hierarchy. Unless named, they have to look the part."""
    levels = _level_cells(table, columns, options)
    if not any(levels.column(levels.header[0])):
        raise UsageError(
            f"{table.path}: the top level, {levels.header[0]!r}, is empty. {advice_on_levels(levels)}"
        )
    if options.levels or options.repeated_names:
        return _noting_missing(_settled(levels, doubts_about_order(levels), options))
    levels = _settled(levels, chain(doubts_about_nesting(levels), doubts_about_order(levels)), options)
    if repeated := [repr(name) for name, _ in _repeated_names(levels)]:
        levels = levels.noting(
            f"read as a separate class under each of its parents: {some_of(repeated)}. "
            "Otherwise pass --repeated-names shared, or leave its column out with --levels"
        )
    return _noting_missing(levels)


def filled(levels: Table, empty_cells: str | None) -> Table:
    """The table with its empty cells read as the user says."""
    if empty_cells is None:
        return levels
    rows: list[list[str]] = []
    for _, cells, _ in levels.rows:
        row = list(cells)
        for level in (level for level, name in enumerate(cells) if not name):
            if empty_cells == "above" and rows and rows[-1][:level] == row[:level]:
                row[level] = rows[-1][level]
            elif empty_cells == "skipped" and any(cells[level:]):
                parent = next(filter(None, reversed(cells[:level])), "")
                row[level] = f"{parent} (no {levels.header[level]})".lstrip()
        rows.append(row)
    return levels.with_cells(levels.header, rows)


def _level_cells(table: Table, columns: Sequence[str], options: TableOptions) -> Table:
    chosen = table.class_names(options.levels) if options.levels else likely_levels(table, columns)
    return filled(split_lineages(chosen, options), options.empty_cells)


def _settled(levels: Table, doubts: Iterable[str], options: TableOptions) -> Table:
    """The first doubt is a refusal, or only a note if the user has said how the columns stand."""
    for doubt in doubts:
        if options.levels or options.repeated_names:
            return levels.noting(f"{doubt}; levels run from coarse to fine")
        raise UsageError(f"{levels.path}: {doubt}. {advice_on_levels(levels)}")
    return levels


def _refuse_gaps(levels: Table) -> None:
    for line, cells, _ in levels.rows:
        for level, (above, name) in zip(levels.header, pairwise(cells), strict=False):
            if name and not above:
                raise UsageError(
                    f"{levels.path}, line {line}: {level!r} is empty above {name!r}. {SETTLE_GAPS}"
                )


def _repeated_names(levels: Table) -> list[tuple[str, dict[str, int]]]:
    """Each name that has several parents on one level, and the first line that gives each parent."""
    first_lines: dict[tuple[int, str], dict[str, int]] = defaultdict(dict)
    for line, cells, _ in levels.rows:
        for level, (parent, name) in enumerate(pairwise(cells)):
            if parent and name:
                first_lines[level, name].setdefault(parent, line)
    return [(name, parents) for (_, name), parents in first_lines.items() if len(parents) > 1]


def _noting_missing(levels: Table) -> Table:
    advice = _advice_on_missing(name for row in levels.rows for name in row.cells)
    return (
        levels.noting(f"only an empty cell is missing, and any other is a class. {advice}")
        if advice
        else levels
    )


def _advice_on_missing(names: Iterable[str]) -> str | None:
    words = sorted(name for name in set(names) if name.lower() in _LIKE_MISSING)
    if not words:
        return None
    flag = f"--missing={shlex.quote(','.join(words))}"
    return f"If {some_of(list(map(repr, words)))} can stand for no class, pass {flag}"
