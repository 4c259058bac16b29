"""Seeded, stratified choices of samples.

Each class is shuffled by a hash of the seed and the file name. The choice therefore depends on neither
the folder layout nor a library's random numbers, and adding an image moves at most one other.
"""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence

from hcapsnet.data.listing import Sample


def hold_out(samples: Sequence[Sample], fraction: float, seed: str) -> tuple[list[Sample], list[Sample]]:
    """(kept, held). A class of two or more has a sample on each side; a lone sample is kept."""
    held: set[int] = set()
    for members in _shuffled_classes(samples, seed):
        held.update(members[: min(max(round(fraction * len(members)), 1), len(members) - 1)])
    kept = [sample for position, sample in enumerate(samples) if position not in held]
    return kept, [samples[position] for position in sorted(held)]


def at_most(samples: Sequence[Sample], limit: int | None, seed: str) -> list[Sample]:
    """`limit` samples with the classes in proportion, and one of each class first."""
    if limit is None or len(samples) <= limit:
        return list(samples)
    ranked = sorted(
        (rank / len(members), position)
        for members in _shuffled_classes(samples, seed)
        for rank, position in enumerate(members)
    )
    return [samples[position] for position in sorted(position for _, position in ranked[:limit])]


def _shuffled_classes(samples: Sequence[Sample], seed: str) -> list[list[int]]:
    classes = defaultdict(list)
    for position, sample in enumerate(samples):
        key = hashlib.sha256(os.fsencode(f"{seed}/{os.path.basename(sample.name)}")).digest()
        classes[sample.label].append((key, position))
    return [[position for _, position in sorted(members)] for members in classes.values()]
