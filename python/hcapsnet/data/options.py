"""What a user can choose about reading a dataset."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, fields, replace

from hcapsnet.errors import UsageError
from hcapsnet.tables.options import TableOptions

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
    ignore_split_flags: bool = False  # only a manifest's column `split`, `set` or `subset` gives the split
    # How tables are read: see TableOptions.
    encoding: str | None = None
    sheet: str | None = None
    header_line: int | None = None
    missing: tuple[str, ...] | None = None
    empty_cells: str | None = None
    parent_column: str | None = None
    lineage_separator: str | None = None
    # Black and white in images of over 8 bits ("0,4095" works too).
    pixel_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for field in ("data_dir", "hierarchy"):
            if (path := getattr(self, field)) is not None:
                object.__setattr__(self, field, os.path.abspath(os.path.expanduser(path)))
        checked = self.for_hierarchy()
        object.__setattr__(self, "levels", checked.levels)
        object.__setattr__(self, "missing", checked.missing)
        if self.pixel_range is not None:
            object.__setattr__(self, "pixel_range", _parse_range(self.pixel_range))

        for field in ("image_size", "train_limit", "test_limit"):
            self._require(field, getattr(self, field) is None or getattr(self, field) >= 1, "at least 1")
        self._require("test_fraction", 0 < self.test_fraction < 1, "above 0 and below 1")
        self._require("val_fraction", 0 <= (self.val_fraction or 0) < 1, "at least 0 and below 1")
        self._require("marine_depth", 1 <= self.marine_depth <= MARINE_LEVELS, f"from 1 to {MARINE_LEVELS}")
        self._require("memory_gb", self.memory_gb >= 0, "at least 0")

    def for_hierarchy(self) -> TableOptions:
        """The options of the table that spells out the hierarchy."""
        return TableOptions(**{field.name: getattr(self, field.name) for field in fields(TableOptions)})

    def for_manifest(self) -> TableOptions:
        """Beside a hierarchy file, the options about columns and rows are that file's alone."""
        if self.hierarchy is None:
            return self.for_hierarchy()
        return replace(self.for_hierarchy(), levels=None, header_line=None, empty_cells=None)

    def _require(self, field: str, holds: bool, expected: str) -> None:
        if not holds:
            raise UsageError(f"--{field.replace('_', '-')} must be {expected}, not {getattr(self, field)!r}")


def _parse_range(given: str | tuple[float, float]) -> tuple[float, float]:
    try:
        black, white = map(float, given.split(",") if isinstance(given, str) else given)
    except (TypeError, ValueError):
        black = white = math.nan
    if not -math.inf < black < white < math.inf:
        raise UsageError(f"--pixel-range must be two rising numbers, such as 0,4095, not {given!r}")
    return black, white
