"""What every reader returns: the samples with their labels, before any image file is opened."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hcapsnet.data.labels import label_for, sorted_hierarchy
from hcapsnet.errors import UsageError
from hcapsnet.hierarchy import Hierarchy

if TYPE_CHECKING:
    import numpy as np

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


class Entry(NamedTuple):
    """An image as the user's files describe it."""

    name: str
    source: Path | int  # a file, or a row of `Listing.pixels`
    class_names: tuple[str, ...]
    split: str | None


class Sample(NamedTuple):
    """An entry whose class has been found in the hierarchy."""

    name: str
    source: Path | int
    label: tuple[int, ...]
    split: str | None


@dataclass
class Listing:
    hierarchy: Hierarchy
    samples: list[Sample]
    problems: list[str]  # a line for each image, or each label, that cannot be used
    notes: list[str] = field(default_factory=list)
    pixels: np.ndarray | None = None  # uint8 [N, C, H, W], for datasets that come as arrays
    val_fraction: float = 0.0  # the dataset's customary hold-out


def label_entries(
    entries: Sequence[Entry], hierarchy: Hierarchy | None, level_names: Sequence[str] | None = None
) -> Listing:
    """Look the entries up in `hierarchy`, or in the one that their own class names spell out.

    `level_names` says that each name sits at its own level's place. Otherwise a name may be on any level.
    """
    if hierarchy is None:
        assert level_names is not None
        rows = {entry.class_names for entry in entries}
        hierarchy = sorted_hierarchy(level_names, filter(_is_path, rows))
    labels: dict[tuple[str, ...], tuple[int, ...]] = {}
    refusals: dict[tuple[str, ...], str] = {}
    for names in {entry.class_names for entry in entries}:
        try:
            labels[names] = label_for(hierarchy, names, by_position=level_names is not None)
        except UsageError as error:
            refusals[names] = str(error)

    samples = []
    refused = defaultdict(list)
    for name, source, class_names, split in entries:
        if class_names in labels:
            samples.append(Sample(name, source, labels[class_names], split))
        else:
            refused[refusals[class_names]].append(name)
    return Listing(hierarchy, samples, [f"{some_of(names)}: {why}" for why, names in refused.items()])


def _is_path(names: Sequence[str]) -> bool:
    filled = sum(map(bool, names))
    return filled > 0 and all(names[:filled])


def some_of(names: Sequence[str]) -> str:
    """The first few names, and a count of the rest."""
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
