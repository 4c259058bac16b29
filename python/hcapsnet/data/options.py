"""What a user can choose about reading a dataset."""

from __future__ import annotations

import os
from dataclasses import dataclass

from hcapsnet.errors import UsageError
from hcapsnet.hierarchy import REPEATED_NAMES

BUILT_IN = ("fashion-mnist", "mnist", "cifar10", "cifar10-dag", "cifar100", "marine-tree")
MARINE_LEVELS = 5


@dataclass(frozen=True)
class DataOptions:
    """Plain values, so `DataOptions(**asdict(options))` survives JSON. Paths are made absolute.

    Messages name each field as its command-line flag: `skip_bad` is `--skip-bad`.
    """

    data_dir: str | None = None  # a built-in dataset's files, or where a manifest's paths start
    hierarchy: str | None = None  # a hierarchy file
    repeated_names: str | None = None  # "shared" or "distinct": a name under two parents in that file
    levels: tuple[str, ...] | None = None  # the columns that are levels, coarsest first ("a,b" works too)
    image_size: int | None = None  # side of the square that images are scaled to
    split_seed: int = 0
    test_fraction: float = 0.2  # of the images, if the data has no test split
    val_fraction: float | None = None  # held out of train if the data has no val split; None: 0, Marine 0.12
    train_limit: int | None = None  # at most this many images, drawn evenly from the classes
    test_limit: int | None = None  # the same for test, and for val
    skip_bad: bool = False  # leave out unreadable images and unknown labels, rather than stop
    marine_depth: int = 3
    memory_gb: float = 4.0  # image files that decode to more than this are streamed from disk

    def __post_init__(self) -> None:
        for field in ("data_dir", "hierarchy"):
            if (path := getattr(self, field)) is not None:
                object.__setattr__(self, field, os.path.abspath(os.path.expanduser(path)))
        if self.levels is not None:
            levels = self.levels.split(",") if isinstance(self.levels, str) else self.levels
            object.__setattr__(self, "levels", tuple(levels))

        for field in ("image_size", "train_limit", "test_limit"):
            self._require(field, getattr(self, field) is None or getattr(self, field) >= 1, "at least 1")
        self._require("repeated_names", self.repeated_names in (None, *REPEATED_NAMES), "shared or distinct")
        self._require("test_fraction", 0 < self.test_fraction < 1, "above 0 and below 1")
        self._require("val_fraction", 0 <= (self.val_fraction or 0) < 1, "at least 0 and below 1")
        self._require("marine_depth", 1 <= self.marine_depth <= MARINE_LEVELS, f"from 1 to {MARINE_LEVELS}")
        self._require("memory_gb", self.memory_gb >= 0, "at least 0")

    def _require(self, field: str, holds: bool, expected: str) -> None:
        if not holds:
            raise UsageError(f"--{field.replace('_', '-')} must be {expected}, not {getattr(self, field)!r}")
