"""Choose the columns that are levels, and find out whether they nest from coarse to fine."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise

from hcapsnet.formatting import some_of
from hcapsnet.tables.names import LEVEL_NAME
from hcapsnet.tables.table import Table

_NOT_A_LEVEL = re.compile(
    r"#|((image|photo|file|row|taxon)[ _]?)?(id|no\.?|index|url|date|count)|common[ _]name|unnamed: \d+"
    r"|(note|remark|comment|description|source|author)s?|photographer|licen[cs]e|width|height|latitude|longitude"
    r"|(k|cv)?[ _-]?fold"
)
ID_NAME = re.compile(r"(.*[ _.-]|label|class|category)?(id|idx|index|code|number|wnid|synset)( \(.*\))?")
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_FILE_OR_LINK = re.compile(r"https?://.*|.*[/\\].*\.[a-z]{3,4}|.+\.(jpe?g|png|tiff?)", re.IGNORECASE)
_ROWS_TO_EXPECT_A_REPEAT = 20
_ROWS_FOR_ADVICE = 2000


def likely_levels(table: Table, columns: Sequence[str]) -> Table:
    """The columns' class names, less those such as `notes`, files, and ids that repeat a column of names."""
    named = table.class_names([name for name in columns if not _NOT_A_LEVEL.fullmatch(name)] or columns)
    cells = {name: named.column(name) for name in named.header}
    values = {name: set(column) - {""} for name, column in cells.items()}
    files = {name for name in cells if values[name] and all(map(_FILE_OR_LINK.fullmatch, values[name]))}
    numbers = {name for name in cells if len(values[name]) > 2 and all(map(_NUMBER.fullmatch, values[name]))}
    ids = numbers | set(filter(ID_NAME.fullmatch, cells))
    worded = {name for name in cells if any(map(str.isalpha, "".join(values[name])))}
    twins = {
        name
        for name in ids
        for other in worded - ids - files
        if _fixes(cells[name], cells[other]) and _fixes(cells[other], cells[name])
    }
    levels = named.class_names([name for name in cells if name not in files | twins] or list(cells))
    if others := [name for name in columns if name not in levels.header]:
        return levels.noting(f"not read as levels, unless --levels names them: {some_of(others)}")
    return levels


def doubts_about_order(levels: Table) -> Iterator[str]:
    """Columns with fewer classes than one before them."""
    for upper, lower in combinations(levels.header, 2):
        pairs = _pairs(levels, upper, lower)
        many, few = len({parent for parent, _ in pairs}), len({name for _, name in pairs})
        # One name, such as "other", may stand below a few of the classes.
        if many > few and (few > 1 or all(levels.column(lower))):
            yield f"{upper!r} has {many:,} classes, but {lower!r} below it has only {few:,}"


def doubts_about_nesting(levels: Table) -> Iterator[str]:
    """Columns of a manifest that say something else about an image than its class."""
    rows = len(levels.rows)
    for name in levels.header if rows >= _ROWS_TO_EXPECT_A_REPEAT else ():
        values = set(levels.column(name))
        is_code = ID_NAME.fullmatch(name) or all(map(_NUMBER.fullmatch, values - {""}))
        if len(values) == rows:
            yield f"no two images share a {name!r}, so it is no level"
        elif is_code and len(levels.header) > 1 and 2 * len(values) > rows:
            yield f"few images share a {name!r}, so it is no level"
    for upper, lower in pairwise(levels.header):
        parents = Counter(name for _, name in _pairs(levels, upper, lower))
        shared = [repr(name) for name, count in sorted(parents.items()) if count > 1]
        are_named_as_levels = LEVEL_NAME.fullmatch(upper) and LEVEL_NAME.fullmatch(lower)
        if len(shared) > max(1, len(parents) / 2) and not are_named_as_levels:
            yield (
                f"{lower!r} does not nest in {upper!r}: {some_of(shared)} are each under several "
                "(if that is meant, pass --repeated-names distinct)"
            )


def advice_on_levels(levels: Table) -> str:
    """How to pass --levels, with the longest chain of these columns that nests."""
    sample = levels._replace(rows=levels.rows[:: 1 + len(levels.rows) // _ROWS_FOR_ADVICE])
    sizes = {name: len(set(sample.column(name)) - {""}) for name in sample.header}
    chains: list[list[str]] = []
    for name in sorted(sizes, key=sizes.__getitem__):
        is_per_row = sizes[name] == len(sample.rows) and not LEVEL_NAME.search(name)
        if sizes[name] > 1 and not is_per_row:
            above = [chain for chain in chains if _nests(sample, chain[-1], name)]
            chains.append([*max(above, key=len, default=[]), name])
    best = max(reversed(chains), key=len, default=["family", "genus", "species"])
    return f"Name the columns that are levels, coarsest first, as in --levels {shlex.quote(','.join(best))}"


def _pairs(levels: Table, upper: str, lower: str) -> set[tuple[str, str]]:
    return set(filter(all, zip(levels.column(upper), levels.column(lower), strict=True)))


def _nests(levels: Table, upper: str, lower: str) -> bool:
    pairs = _pairs(levels, upper, lower)
    return len(pairs) == len({name for _, name in pairs})


def _fixes(keys: Sequence[str], values: Sequence[str]) -> bool:
    """Whether equal keys always stand beside equal values."""
    seen: dict[str, str] = {}
    return all(seen.setdefault(key, value) == value for key, value in zip(keys, values, strict=True))
