"""Find the class that a folder's or a row's names stand for."""

from collections.abc import Iterable, Sequence

from hcapsnet.errors import UsageError, did_you_mean
from hcapsnet.formatting import some_of
from hcapsnet.hierarchy import Hierarchy, Node


def sorted_hierarchy(
    level_names: Sequence[str], rows: Iterable[Sequence[str]], repeated_names: str | None
) -> Hierarchy:
    """Classes in order of their paths' names, so that every layout of a dataset numbers them alike."""
    return Hierarchy.from_rows(
        level_names, sorted(map(tuple, rows)), repeated_names=repeated_names or "distinct"
    )


def label_for(
    hierarchy: Hierarchy, names: Sequence[str], *, by_position: bool, nested: bool, hints: bool
) -> tuple[int, ...]:
    """The row of labels for the class that `names` end in; the names before it must be its ancestors.

    With `by_position`, names[level] is on that level, and may be empty. Otherwise levels may be skipped,
    though in `nested` data, whose paths start at the top, the reading by position comes first.
    `hints` looks for a like name if the label is unknown, which is slow among many classes.
    """
    given = [(level, name) for level, name in enumerate(names) if name]
    if not given:
        raise UsageError("no label")
    found = _on_their_levels(hierarchy, given) if by_position or nested else []
    if not found and not by_position:
        words = [name for _, name in given]
        # A class whose name holds a slash can only be stored as one folder inside another.
        found = _on_any_level(hierarchy, words) or _on_any_level(hierarchy, ["/".join(words)])

    text = "/".join(name for _, name in given)
    if not found:
        raise UsageError(f"unknown label {text!r}{_hint(given[-1][1], hierarchy) if hints else ''}")
    if len(found) > 1:
        parents = (hierarchy.names_of(hierarchy.lineage(*node))[:-1] for node in found)
        choices = some_of([repr("/".join([*above, given[-1][1]])) for above in parents], " or ")
        raise UsageError(f"ambiguous label {text!r}, which could be {choices}")
    return hierarchy.lineage(*found[0])


def _on_their_levels(hierarchy: Hierarchy, given: list[tuple[int, str]]) -> list[Node]:
    *above, (level, name) = given
    return [
        (level, index)
        for index in hierarchy.find(level, name)
        if all(_is_above(hierarchy, (level, index), [upper], other) for upper, other in above)
    ]


def _on_any_level(hierarchy: Hierarchy, names: list[str]) -> list[Node]:
    *above, name = names
    found = [
        (level, index)
        for level in range(len(hierarchy.sizes))
        for index in hierarchy.find(level, name)
        if all(_is_above(hierarchy, (level, index), range(level), other) for other in above)
    ]
    # A group and its member may share a name, as genus and species do: the member is meant.
    groups = {ancestor for node in found for ancestor in hierarchy.ancestors(*node) - {node}}
    return [node for node in found if node not in groups]


def _is_above(hierarchy: Hierarchy, node: Node, levels: Iterable[int], name: str) -> bool:
    ancestors = hierarchy.ancestors(*node)
    return any((level, index) in ancestors for level in levels for index in hierarchy.find(level, name))


def _hint(name: str, hierarchy: Hierarchy) -> str:
    known = [name for level in hierarchy.classes for name in level]
    hint = (
        f"the hierarchy has {name!r} elsewhere" if name in known else did_you_mean(name, known, cutoff=0.75)
    )
    return hint and f" ({hint})"
