"""Divide samples into splits, by seeded and stratified choices where the data gives none.

Each class is shuffled by a hash of the seed and the file name. The choice therefore depends on neither
the folder layout nor a library's random numbers.
"""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hcapsnet.data.checks import trained_classes
from hcapsnet.data.groups import copies_among
from hcapsnet.data.listing import Listing, Sample
from hcapsnet.data.options import DataOptions
from hcapsnet.errors import UsageError
from hcapsnet.formatting import counted, some_of
from hcapsnet.hierarchy import Hierarchy, path_end

Parts = dict[str, list[Sample]]  # by split


class Division(NamedTuple):
    parts: Parts  # always with train and test; either may be empty
    listing: Listing  # with notes on the splits, and lines on what was left out of them
    is_test_drawn: bool


def given_parts(listing: Listing) -> Parts:
    """The samples by the split that their files give them, which is train if they give none."""
    samples = listing.samples
    if listing.pixels is None:
        # One order for every layout of the same files.
        samples = sorted(
            samples, key=lambda sample: (sample.label, os.path.basename(sample.name), sample.name)
        )
    parts: Parts = {}
    for sample in samples:
        parts.setdefault(sample.split or "train", []).append(sample)
    return parts


def divide(listing: Listing, options: DataOptions) -> Division:
    """The given splits, and drawn ones where those are lacking. Val and test keep what can be scored."""
    parts, notes, seed = {"train": [], **given_parts(listing)}, [], options.split_seed
    if "test" not in parts and "val" in parts:
        parts["test"] = parts.pop("val")
        notes.append("The val split serves as the test split.")
    is_test_drawn = "test" not in parts
    val_fraction = listing.val_fraction if options.val_fraction is None else options.val_fraction
    fractions = {"test": options.test_fraction, "val": val_fraction}
    drawn = {split: fraction for split, fraction in fractions.items() if fraction and split not in parts}
    seeks_copies = drawn and not (options.allow_copies or options.group_by)
    copies = copies_among([sample.source for sample in parts["train"]]) if seeks_copies else {}
    for split, fraction in drawn.items():
        parts["train"], held = hold_out(parts["train"], fraction, f"{seed}/{split}", copies)
        if held or split == "test":
            parts[split] = held
            what = "training class" if split == "val" else "class"
            manner = f", in whole groups by {options.group_by}" if options.group_by else ""
            notes.append(f"The {split} split is {fraction:.0%} of each {what}{manner} (split seed {seed}).")
        else:
            notes.append("There is no val split, since no class has two separate training images.")

    for split, samples in parts.items():
        limit = options.train_limit if split == "train" else options.test_limit
        parts[split] = at_most(samples, limit, f"{seed}/limit")
        if len(parts[split]) < len(samples):
            notes.append(f"Limited to {limit:,} of {len(samples):,} {split} images.")
    for split in ("val", "test"):
        if parts["train"] and parts.get(split):
            parts[split], left_out = _fit_to_score(split, parts, listing.hierarchy, options)
            listing = listing.leaving_out(*left_out)
    return Division(parts, listing.noting(*notes), is_test_drawn)


def hold_out(
    samples: Sequence[Sample], fraction: float, seed: str, copies: Mapping[Path | int, Hashable]
) -> tuple[list[Sample], list[Sample]]:
    """(kept, held), with each group and each set of copies on one side.

    Every class keeps a sample. Groups are taken in shuffled order, each if that brings its classes nearer
    to their share. A class that has none after that gives up its smallest group.
    """
    groups = defaultdict(list)
    for position in _shuffled(samples, seed):
        sample = samples[position]
        groups[sample.group or copies.get(sample.source, (position,))].append(position)
    totals = Counter(sample.label for sample in samples)
    wanted = {label: max(round(fraction * total), 1) for label, total in totals.items()}
    taken: Counter[tuple[int, ...]] = Counter()
    held: set[int] = set()
    for is_last_resort, order in ((False, list(groups.values())), (True, sorted(groups.values(), key=len))):
        for members in order:
            counts = Counter(samples[position].label for position in members).items()
            gain = sum(count * (2 * (wanted[label] - taken[label]) - count) for label, count in counts)
            is_wanted = not any(taken[label] for label, _ in counts) if is_last_resort else gain > 0
            if is_wanted and all(taken[label] + count < totals[label] for label, count in counts):
                taken.update(dict(counts))
                held.update(members)
    kept = [sample for position, sample in enumerate(samples) if position not in held]
    return kept, [samples[position] for position in sorted(held)]


def at_most(samples: Sequence[Sample], limit: int | None, seed: str) -> list[Sample]:
    """`limit` samples with the classes in proportion, and one of each class first."""
    if limit is None or len(samples) <= limit:
        return list(samples)
    classes = defaultdict(list)
    for position in _shuffled(samples, seed):
        classes[samples[position].label].append(position)
    ranked = sorted(
        (rank / len(members), position)
        for members in classes.values()
        for rank, position in enumerate(members)
    )
    return [samples[position] for position in sorted(position for _, position in ranked[:limit])]


def _shuffled(samples: Sequence[Sample], seed: str) -> list[int]:
    keys = [hashlib.sha256(os.fsencode(f"{seed}/{os.path.basename(s.name)}")).digest() for s in samples]
    return sorted(range(len(samples)), key=keys.__getitem__)


def _fit_to_score(
    split: str, parts: Parts, hierarchy: Hierarchy, options: DataOptions
) -> tuple[list[Sample], list[str]]:
    """The samples whose class was trained on and whose group was not, and lines that name the others."""
    trained = trained_classes(hierarchy, (sample.label for sample in parts["train"]))
    seen = {sample.group for other in {"train", "val"} - {split} for sample in parts.get(other, ())}
    kept, causes = [], defaultdict(list)
    for sample in parts[split]:
        if not options.literal and path_end(sample.label) not in trained:
            causes["whose class has no training image"].append("/".join(hierarchy.names_of(sample.label)))
        elif sample.group and sample.group in seen:
            causes["whose group is also trained or validated on"].append(sample.group)
        else:
            kept.append(sample)
    lines = [
        f"{counted(len(names), f'{split} image')} {cause}: {some_of(dict.fromkeys(names))}"
        for cause, names in causes.items()
    ]
    if not kept:
        raise UsageError(
            f"no image of the {split} split can be scored: it has {' and '.join(lines)}. Mend its labels, "
            "or take it out of the data so that another is drawn"
        )
    return kept, lines
