"""Checks on the classes that the user's files spell out, whatever form those files have."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from decimal import Decimal

from hcapsnet.formatting import some_of
from hcapsnet.hierarchy import Hierarchy, Node, path_end

_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?")
_LIST = re.compile(r"""[\[({]\s*(['"].*['"]|\d+)\s*,\s*(['"].*['"]|\d+).*[\])}]""")


def doubts_about_classes(hierarchy: Hierarchy, *, are_labels: bool) -> Iterator[str]:
    """Signs that one class is spelt in two ways or, if the names `are_labels`, that one lists several."""
    spellings: dict[Hashable, set[str]] = defaultdict(set)
    levels: dict[int, set[str]] = defaultdict(set)
    for row in hierarchy.name_rows():
        for level, name in enumerate(row):
            spellings[row[:level], whatever_the_spelling(name)].add(name)
            levels[level].add(name)
    if alike := [" and ".join(map(repr, sorted(names))) for names in spellings.values() if len(names) > 1]:
        yield f"some classes seem to be spelt in two ways: {some_of(alike, '; ')}. Spell each in one way"
    several = [
        repr(name) for names in levels.values() for name in sorted(names) if _lists_classes(name, names)
    ]
    if several and are_labels:
        yield (
            f"some labels seem to list several classes: {some_of(several)}. An image can have only one "
            "class on each level, so choose one or leave the image out"
        )


def trained_classes(hierarchy: Hierarchy, labels: Iterable[Sequence[int]]) -> set[Node]:
    """The classes that these rows of labels name, and all above them."""
    return {node for end in set(map(path_end, set(map(tuple, labels)))) for node in hierarchy.ancestors(*end)}


def whatever_the_spelling(name: str) -> Hashable:
    """`1` is `1.0`, and `Red_fox` is `red fox`. The letters `a` and `A` are two classes."""
    if _NUMBER.fullmatch(name):
        return Decimal(name)
    folded = unicodedata.normalize("NFKC", name).lower().removesuffix(".")
    return re.sub(r"(?<=[^\W\d_])[ ._-]+(?=\w)", "", folded) if len(name) > 1 else name


def _lists_classes(name: str, classes: set[str]) -> bool:
    ways = ({part.strip(" '\"[]") for part in re.split(between, name)} for between in ("[,;|+&]", " "))
    return bool(_LIST.fullmatch(name)) or any(len(parts) > 1 and parts <= classes for parts in ways)
