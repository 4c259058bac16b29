"""Tables in which each row names one class and its parent."""

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from hcapsnet.errors import UsageError
from hcapsnet.formatting import some_of
from hcapsnet.tables.level_columns import ID_NAME, likely_levels
from hcapsnet.tables.names import LEVEL_NAME, clean_name, column_name, default_level_names
from hcapsnet.tables.options import TableOptions
from hcapsnet.tables.rows import Row
from hcapsnet.tables.table import Table

_PARENT_NAME = re.compile(r"parent([ _]?(id|name|class|category|label))?")
_NO_PARENT = ("0", "-1", "null", "none", "na", "nan", "\\n")
_MOST_STEPS = 10_000_000  # over all paths; shared classes multiply them


def parent_column(table: Table, options: TableOptions) -> str | None:
    """The column of parents, if each row names one class and the class above it."""
    if options.parent_column is not None:
        return column_name(options.parent_column)
    parent = next(filter(_PARENT_NAME.fullmatch, table.header), None)
    others = [name for name in table.header if name != parent]
    if options.levels or parent is None or not others:
        return None
    key = _key_column(table, parent)
    child, *more = likely_levels(table, others).header
    if more or (key and ID_NAME.fullmatch(key) and len(others) > 1):
        return parent if key and (ID_NAME.fullmatch(key) or not _are_numbers(table.column(key))) else None
    # Where no parent has a row of its own, `parent,child` is two levels like any others.
    comes_last = table.header.index(parent) > table.header.index(child)
    return (
        parent
        if comes_last or not _are_numbers(_in_both_columns(table.class_names([parent, child])))
        else None
    )


def paths_from_parents(table: Table, parent: str, options: TableOptions) -> Table:
    """Every path from the top to a leaf. Parents are given by name, or by what another column holds."""
    key = _key_column(table, parent)
    column = _class_column(table, parent, key, options.levels)
    keys, classes = (list(map(clean_name, table.column(name))) for name in (key or column, column))
    name_of = dict(zip(keys, classes, strict=True))

    parents: dict[str, dict[str, int]] = defaultdict(dict)  # with the line that says so
    for row, child, above in zip(table.rows, keys, map(clean_name, table.column(parent)), strict=True):
        if above == child or (above not in name_of and above.lower() in _NO_PARENT):
            above = ""
        if child and not name_of[child]:
            raise UsageError(f"{table.path}, line {row.line}: {column!r} is empty")
        if above and above not in name_of and key not in (None, column):
            raise UsageError(f"{table.path}, line {row.line}: no row has the {key} {above!r}")
        parents[child or above].setdefault(above if child else "", row.line)
    parents.pop("", None)
    rows = [
        Row(line, tuple(name_of.get(node, node) for node in path))
        for line, path in _paths(table, parents, options.repeated_names)
    ]
    depth = max((len(row.cells) for row in rows), default=1)
    return table._replace(rows=rows).with_cells(default_level_names(depth), (row.cells for row in rows))


def checked_for_parents(levels: Table) -> Table:
    """Two columns in which classes come back as groups may be a list of parents and children."""
    both = _in_both_columns(levels) if len(levels.header) == 2 else []
    if not both or all(map(LEVEL_NAME.fullmatch, levels.header)):
        return levels
    left, right = (set(levels.column(name)) - {""} for name in levels.header)
    doubt = (
        f"both columns hold {some_of(list(map(repr, both)))}. If each row names a class and its parent, pass "
        f"--parent-column {shlex.quote(levels.header[len(left) > len(right)])}; if these are two levels, "
        f"--levels {shlex.quote(','.join(levels.header))}"
    )
    # Each level may number its classes from the start.
    if 2 * len(both) >= min(len(left), len(right)) and not _are_numbers(both):
        raise UsageError(f"{levels.path}: {doubt}")
    return levels.noting(f"read as two levels, but {doubt}")


def _in_both_columns(pairs: Table) -> list[str]:
    """But a group and its member may share a name, and any group may have an "other"."""
    rows = {row.cells for row in pairs.rows}
    left, right = ({row[side] for row in rows} for side in (0, 1))
    return sorted(
        name for name in left & right if (name, name) not in rows and name.lower() not in ("", "other")
    )


def _are_numbers(names: Sequence[str]) -> bool:
    return all(name.isdigit() for name in names if name)


def _key_column(table: Table, parent: str) -> str | None:
    """The column in which the most parents have a row of their own."""
    parents = table.column(parent)
    found = {
        name: len(
            {cell for cell, above in zip(table.column(name), parents, strict=True) if cell and cell != above}
            & {*parents}
        )
        for name in table.header
    }
    return max(found, key=found.__getitem__) if any(found.values()) else None


def _class_column(table: Table, parent: str, key: str | None, levels: Sequence[str] | None) -> str:
    others = [name for name in table.header if name not in (parent, key)]
    if levels:
        names = [name for name in map(column_name, levels) if name != parent]
    elif key and not (others and ID_NAME.fullmatch(key)):
        names = [key]
    else:
        names = ["name"] if "name" in others else others and list(likely_levels(table, others).header)
    if len(names) != 1:
        raise UsageError(f"{table.path}: name the one column of classes beside {parent!r} with --levels")
    return names[0]


def _paths(
    table: Table, parents: dict[str, dict[str, int]], repeated_names: str | None
) -> list[tuple[int, tuple[str, ...]]]:
    """Each leaf's line and paths, in the file's order."""
    above = {node: [parent for parent in lines if parent] for node, lines in parents.items()}
    if repeated_names is None:
        refuse_repeated_names(
            table, [(node, {parent: parents[node][parent] for parent in above[node]}) for node in above]
        )
    paths: dict[str, list[tuple[str, ...]]] = {}
    count = 0
    try:
        for node in TopologicalSorter(above).static_order():
            paths[node] = [(*path, node) for top in above.get(node, ()) for path in paths[top]] or [(node,)]
            if (count := count + sum(map(len, paths[node]))) > _MOST_STEPS:
                raise UsageError(
                    f"{table.path} spells out too many paths, or too deep ones, to be a hierarchy"
                )
    except CycleError as error:
        raise UsageError(
            f"{table.path}: a class is its own ancestor: {some_of(error.args[1], ' > ')}"
        ) from error
    groups = {parent for tops in above.values() for parent in tops}
    return [
        (min(parents[node].values()), path) for node in above if node not in groups for path in paths[node]
    ]


def refuse_repeated_names(table: Table, parents: list[tuple[str, dict[str, int]]]) -> None:
    """Refuse any name with several parents. Each parent comes with the line that gives it."""
    clashes = [
        f"{name!r} is under "
        + some_of([f"{parent!r} (line {line})" for parent, line in lines.items()], " and ")
        for name, lines in parents
        if len(lines) > 1
    ]
    if clashes:
        raise UsageError(
            f"{table.path}: {some_of(clashes, '; ', width=200)}. Unless a parent is misspelt, pass "
            "--repeated-names shared if such a name is one class with several parents, or "
            "--repeated-names distinct if these are different classes (in Python, repeated_names=). "
            "If a column is no level, name the others with --levels"
        )
