"""Cells that hold a whole path, such as `animal > bird > robin`."""

import re
import shlex
from collections import Counter

from hcapsnet.errors import UsageError
from hcapsnet.tables.names import clean_name, default_level_names
from hcapsnet.tables.options import TableOptions
from hcapsnet.tables.table import Table

_PLAIN_SEPARATORS = ("->", ">", "→", "›", "»")
# These also occur in names, such as "T-shirt/top".
_DOUBTFUL_SEPARATORS = ("::", ";", "|", "/", "\\")


def split_lineages(levels: Table, options: TableOptions) -> Table:
    """A level for each step of cells such as `animal > bird > robin`. Other tables are left as they are."""
    separator = options.lineage_separator or (None if options.levels else _lineage_separator(levels))
    if separator is None:
        return levels
    paths = [
        [clean_name(name) for cell in row.cells for name in cell.removeprefix(separator).split(separator)]
        for row in levels.rows
    ]
    paths = [["" if name in (options.missing or ()) else name for name in path] for path in paths]
    depth = max((level + 1 for path in paths for level, name in enumerate(path) if name), default=1)
    if depth <= len(levels.header):
        return levels.noting(f"no cell holds the --lineage-separator {separator!r}")
    return levels.with_cells(default_level_names(depth), (path[:depth] for path in paths))


def _lineage_separator(levels: Table) -> str | None:
    for name in levels.header:
        values = set(levels.column(name)) - {""}
        for separator in _PLAIN_SEPARATORS + _DOUBTFUL_SEPARATORS:
            steps = [value.removeprefix(separator).partition(separator) for value in values]
            tops = Counter(top.strip() for top, _, rest in steps if rest and re.search(r"[^\W\d]", top))
            paths = tops.total() + len(values & tops.keys())  # a short branch may stop at the top
            is_plain = separator in _PLAIN_SEPARATORS
            if 2 * paths <= len(values):
                continue
            if is_plain and len(levels.header) == 1:
                return separator
            if is_plain or (len(levels.header) == 1 and len(tops) < paths):
                whole = shlex.quote(",".join(levels.header))
                example = max(sorted(values), key=len)
                raise UsageError(
                    f"{levels.path}: {name!r} seems to hold whole paths, such as {example!r}. "
                    f"Pass --levels {shlex.quote(name)} --lineage-separator {shlex.quote(separator)} to make "
                    f"levels of their steps, or --levels {whole} alone to keep each cell as one name. "
                    "If a cell lists several classes of one image, keep only one of them"
                )
    return None
