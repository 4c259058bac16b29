"""Choose the columns that are levels, and find out whether they nest from coarse to fine."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise

from hcapsnet.formatting import some_of
from hcapsnet.tables.names import LEVEL_NAME, SOUNDS_LIKE_A_LEVEL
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
_SHARE_THAT_NESTS = 0.95  # real tables have a few misfiled rows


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
        if len({*zip(cells[name], cells[other], strict=True)}) == len({*cells[name]}) == len({*cells[other]})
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


def coarsest_first(levels: Table) -> Table:
    """The table, with its columns turned round if they are levels that run from fine to coarse."""
    if not any(doubts_about_order(levels)) or not all(map(SOUNDS_LIKE_A_LEVEL.fullmatch, levels.header)):
        return levels
    turned = levels.class_names(levels.header[::-1])
    nests = all(_nests(turned, *pair) for pair in pairwise(turned.header))
    return turned if nests and len(set(turned.column(turned.header[0]))) > 1 else levels


def doubts_about_nesting(levels: Table) -> Iterator[str]:
    """Columns of a manifest that say something else about an image than its class."""
    for name in levels.header:
        if len(set(levels.column(name))) == len(levels.rows) >= _ROWS_TO_EXPECT_A_REPEAT:
            yield f"no two images share a {name!r}, so it is no level"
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
    """How to pass --levels, with the longest chain of the columns that sound like levels and nest."""
    sizes = {
        name: len(set(levels.column(name))) for name in filter(SOUNDS_LIKE_A_LEVEL.fullmatch, levels.header)
    }
    chains: list[list[str]] = []
    for name in sorted((name for name in sizes if sizes[name] > 1), key=sizes.__getitem__):
        above = [chain for chain in chains if _nests(levels, chain[-1], name)]
        chains.append([*max(above, key=len, default=[]), name])
    best = ",".join(levels.titles.get(name, name) for name in max(reversed(chains), key=len, default=[]))
    return "Name the columns that are levels, coarsest first, with --levels" + f" {shlex.quote(best)}" * bool(
        best
    )


def _pairs(levels: Table, upper: str, lower: str) -> set[tuple[str, str]]:
    return set(filter(all, zip(levels.column(upper), levels.column(lower), strict=True)))


def _nests(levels: Table, upper: str, lower: str) -> bool:
    pairs = Counter(filter(all, zip(levels.column(upper), levels.column(lower), strict=True)))
    under_the_usual_parent = {name: count for (_, name), count in reversed(pairs.most_common())}
    return sum(under_the_usual_parent.values()) >= _SHARE_THAT_NESTS * pairs.total()
