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


def spell_out_hierarchy(
    entries: Sequence[Entry], level_names: Sequence[str], repeated_names: str | None = None
) -> Hierarchy:
    """The hierarchy whose paths are the entries' own class names."""
    rows = [names for names in {entry.class_names for entry in entries} if _is_path(names)]
    return sorted_hierarchy(level_names, rows, repeated_names)


def label_entries(entries: Sequence[Entry], hierarchy: Hierarchy, *, by_position: bool = False) -> Listing:
    """Look each entry's class up. `by_position` says that each name sits at its own level's place."""
    rows = {entry.class_names for entry in entries}
    nested = any(len(names) > 1 and hierarchy.find(0, names[0]) for names in rows)
    labels: dict[tuple[str, ...], tuple[int, ...]] = {}
    refusals: dict[tuple[str, ...], str] = {}
    for names in rows:
        try:
            labels[names] = label_for(hierarchy, names, by_position=by_position, nested=nested)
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
