"""What every reader returns: the samples with their labels, before any image file is opened."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hcapsnet.data.labels import label_for, sorted_hierarchy
from hcapsnet.errors import UsageError
from hcapsnet.formatting import some_of
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.tables.paths import SETTLE_GAPS

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_LABELS_WITH_A_HINT = 20


class Entry(NamedTuple):
    """An image as the user's files describe it."""

    name: str
    source: Path | int  # a file, or a row of `Listing.pixels`
    class_names: tuple[str, ...]
    split: str | None
    group: str | None = None


class Sample(NamedTuple):
    """An entry whose class has been found in the hierarchy."""

    name: str
    source: Path | int
    label: tuple[int, ...]
    split: str | None
    group: str | None


class Problem(NamedTuple):
    """Images that cannot be used, all for one reason."""

    names: Sequence[str]
    why: str

    def __str__(self) -> str:
        return f"{some_of(self.names)}: {self.why}"


@dataclass(frozen=True)
class Listing:
    hierarchy: Hierarchy
    samples: Sequence[Sample]
    problems: tuple[Problem, ...] = ()  # they stop the run, without `skip_bad`
    doubts: tuple[str, ...] = ()  # about the labels: they stop training, without `trust_labels`
    left_out: tuple[str, ...] = ()  # a line for each kind of image that is not used, for the results
    notes: tuple[str, ...] = ()
    pixels: np.ndarray | None = None  # uint8 [N, C, H, W], for datasets that come as arrays
    val_fraction: float = 0.0  # the dataset's customary hold-out

    def noting(self, *notes: str) -> "Listing":
        return replace(self, notes=(*self.notes, *notes))

    def leaving_out(self, *lines: str) -> "Listing":
        return replace(self, left_out=(*self.left_out, *lines))


def spell_out_hierarchy(
    entries: Sequence[Entry], level_names: Sequence[str], repeated_names: str | None = None
) -> Hierarchy:
    """The hierarchy whose paths are the entries' own class names."""
    rows = [names for names in {entry.class_names for entry in entries} if _is_path(names)]
    return sorted_hierarchy(level_names, rows, repeated_names)


def label_entries(entries: Sequence[Entry], hierarchy: Hierarchy, *, by_position: bool = False) -> Listing:
    """Look each entry's class up. `by_position` says that each name sits at its own level's place."""
    rows = list(dict.fromkeys(entry.class_names for entry in entries))
    extra = 0 if by_position else _levels_above(hierarchy, rows)
    labels, refusals = look_up(hierarchy, rows, extra, by_position)

    samples = []
    refused = defaultdict(list)
    for name, source, class_names, split, group in entries:
        if class_names in labels:
            samples.append(Sample(name, source, labels[class_names], split, group))
        else:
            has_gap = by_position and not _is_path(class_names) and any(class_names)
            refused[refusals[class_names] + f". {SETTLE_GAPS}" * has_gap].append(name)
    listing = Listing(hierarchy, samples, tuple(Problem(names, why) for why, names in refused.items()))
    if extra:
        above = sorted({"/".join(names[:extra]) for names in rows})
        return listing.noting(f"Above the hierarchy's top level, and ignored: {some_of(above)}.")
    return listing


def _levels_above(hierarchy: Hierarchy, rows: list[tuple[str, ...]]) -> int:
    """How many leading names lie above the hierarchy's top level: in no row does one name a class."""
    known = {part for path in hierarchy.name_rows() for name in path for part in (name, name.split("/")[0])}
    columns = zip(*rows, strict=False)
    return next((depth for depth, names in enumerate(columns) if not known.isdisjoint(names)), 0)


def look_up(
    hierarchy: Hierarchy, rows: list[tuple[str, ...]], start: int, by_position: bool
) -> tuple[dict[tuple[str, ...], tuple[int, ...]], dict[tuple[str, ...], str]]:
    """The label of each row's names from `start` on, or why there is none."""
    nested = not start and any(len(names) > 1 and hierarchy.find(0, names[0]) for names in rows)
    labels = {}
    refusals: dict[tuple[str, ...], str] = {}
    for names in rows:
        try:
            labels[names] = label_for(
                hierarchy,
                names[start:],
                by_position=by_position,
                nested=nested,
                hints=len(refusals) < _LABELS_WITH_A_HINT,
            )
        except UsageError as error:
            refusals[names] = str(error)
    return labels, refusals


def _is_path(names: Sequence[str]) -> bool:
    """Whether there is a name, and no empty cell before one."""
    return any(names) and all(names[: sum(map(bool, names))])
