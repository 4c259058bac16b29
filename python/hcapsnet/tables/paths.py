"""From a hierarchy file, or a manifest's label columns, to a row of class names for each path."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from pathlib import Path

from hcapsnet.errors import UsageError
from hcapsnet.formatting import some_of
from hcapsnet.tables.level_columns import (
    advice_on_levels,
    coarsest_first,
    doubts_about_nesting,
    doubts_about_order,
    likely_levels,
)
from hcapsnet.tables.lineages import split_lineages
from hcapsnet.tables.names import SOUNDS_LIKE_A_LEVEL, column_name, column_title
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
_NEVER_A_CLASS = re.compile(r"#[a-z/0]+[!?]|#?n/a|err:\d+|<na>|nan|null|\(null\)|\\n", re.IGNORECASE)
_LIKE_MISSING = re.compile(rf"{_NEVER_A_CLASS.pattern}|na|none|nil|--?|[–—?]", re.IGNORECASE)
_ZERO_OR_ONE = re.compile(r"-?[01](\.0)?|true|false|", re.IGNORECASE)


def read_paths(path: Path, options: TableOptions) -> Table:
    """A hierarchy file as a column for each level, in which every row is a path from the top."""
    table = read_table(path, options)
    if parent := parent_column(table, options):
        return _checked_for_missing(paths_from_parents(table, parent, options), options)
    levels = _level_cells(table, table.header, options)
    levels = levels._replace(rows=[row for row in levels.rows if any(row.cells)])
    if not options.levels:
        levels = checked_for_parents(levels)
    levels = _settled(levels, doubts_about_order(levels), options)
    _refuse_gaps(levels)
    if options.repeated_names is None:
        refuse_repeated_names(levels, _parents_by_name(levels))
    return levels


def label_paths(table: Table, columns: Sequence[str], options: TableOptions) -> Table:
    """The columns of a manifest that spell out its hierarchy. Unless named, they have to look the part."""
    levels = _level_cells(table, columns, options)
    if not any(levels.column(levels.header[0])):
        raise UsageError(
            f"{table.path}: the top level, {levels.header[0]!r}, is empty. {advice_on_levels(levels)}"
        )
    if not options.trust_labels:
        _refuse_a_column_for_each_class(levels)
    if options.levels or options.repeated_names:
        return _settled(levels, doubts_about_order(levels), options)
    _settled(levels, chain(doubts_about_nesting(levels), doubts_about_order(levels)), options)
    # A patient nests in a diagnosis just as a species does in a genus, so only the name tells them apart.
    *above, last = (levels.titles.get(name, name) for name in levels.header)
    if above and not (options.trust_labels or SOUNDS_LIKE_A_LEVEL.fullmatch(last.lower())):
        raise UsageError(
            f"{table.path}: cannot tell whether {last!r} holds classes. If it does, pass --levels "
            f"{shlex.quote(','.join([*above, last]))}. If it names a patient, a video or the like, pass "
            f"--group-by {shlex.quote(last)}, which keeps each on one side of the split"
        )
    return levels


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
    if options.levels:
        titles = {column_name(name): column_title(name) for name in options.levels if table.titles}
        chosen = table.class_names(options.levels)._replace(titles=titles)
    else:
        chosen = coarsest_first(likely_levels(table, columns))
    return _checked_for_missing(filled(split_lineages(chosen, options), options.empty_cells), options)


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


def _refuse_a_column_for_each_class(levels: Table) -> None:
    marks = [name for name in levels.header if all(map(_ZERO_OR_ONE.fullmatch, set(levels.column(name))))]
    if len(marks) > 1:
        raise UsageError(
            f"{levels.path} seems to have a column of 0 and 1 for each class ({some_of(marks)}). Write each "
            "image's class in one column, or pass --trust-labels if these columns are levels"
        )


def _parents_by_name(levels: Table) -> list[tuple[str, dict[str, int]]]:
    """Each name on each level, and the first line that gives each of its parents."""
    first_lines: dict[tuple[int, str], dict[str, int]] = defaultdict(dict)
    for line, cells, _ in levels.rows:
        for level, (parent, name) in enumerate(pairwise(cells)):
            if parent and name:
                first_lines[level, name].setdefault(parent, line)
    return [(name, parents) for (_, name), parents in first_lines.items()]


def _checked_for_missing(levels: Table, options: TableOptions) -> Table:
    """A word such as NA may be one class in one place. In several places, it stands for none."""
    found = [
        (cells[: level + 1], f"line {line} ({name!r} under {levels.header[level]!r})")
        for line, cells, _ in levels.rows
        for level, name in enumerate(cells)
        if _LIKE_MISSING.fullmatch(name)
    ]
    if not found:
        return levels
    places = Counter(path[-1] for path in {path for path, _ in found})
    advice = f"If that means no label, pass --missing={shlex.quote(','.join(sorted(places)))}"
    wrong = [cell for (*_, name), cell in found if places[name] > 1 or _NEVER_A_CLASS.fullmatch(name)]
    if wrong and not options.trust_labels:
        raise UsageError(
            f"{levels.path} seems to have no class on {some_of(wrong)}. {advice}; if it is a class, "
            "pass --trust-labels. If its column is no level, name the others with --levels"
        )
    return levels.noting(f"read as a class: {some_of(sorted(places))}. {advice}")
