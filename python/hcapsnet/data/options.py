"""What a user can choose about reading a dataset."""

import math
import os
from dataclasses import KW_ONLY, dataclass, replace

from hcapsnet.tables.options import TableOptions, option, switch

BUILT_IN = ("fashion-mnist", "mnist", "cifar10", "cifar10-dag", "cifar100", "marine-tree")
MARINE_LEVELS = 5

PixelRange = tuple[float, float]  # black, white


@dataclass(frozen=True)
class DataOptions(TableOptions):
    """How to read and split a dataset. `hcapsnet train --help` explains each field as a flag.

    The fields hold plain values, so `DataOptions(**asdict(options))` survives JSON. Paths are made absolute,
    and a list may be given as one string with commas.

    Example:
        >>> DataOptions(levels="family,genus", group_by="specimen", pixel_range="0,4095").pixel_range
        (0.0, 4095.0)
    """

    data_dir: str | None = option(
        None, "Look in this folder for a manifest's images or a built-in dataset's files.", metavar="DIR"
    )
    hierarchy: str | None = option(
        None, "Take the classes from this table, which has a column for each level.", metavar="FILE"
    )
    _: KW_ONLY
    val_data: str | None = option(None, "Validate on this manifest or image folder.", metavar="DATA")
    test_data: str | None = option(None, "Test on this manifest or image folder.", metavar="DATA")
    group_by: str | None = option(
        None,
        "Keep each patient, video or specimen on one side of every split. Give a manifest's column, or a "
        "regular expression whose first group finds it in a file name, such as 'fish_([0-9]+)_'.",
        metavar="COLUMN_OR_PATTERN",
    )
    test_fraction: float = option(
        0.2,
        "Test on this share of the images if there is no test split (default: 0.2).",
        type=float,
        metavar="F",
    )
    val_fraction: float | None = option(
        None,
        "Validate on this share of the training images if there is no validation split "
        "(default: set by the recipe).",
        type=float,
        metavar="F",
    )
    split_seed: int = option(0, "Draw the splits with this random seed (default: 0).", type=int, metavar="S")
    ignore_split_flags: bool = switch("Do not take the split from a column such as is_valid.")
    allow_copies: bool = switch("Let copies of an image lie on both sides of a split, and score them.")
    train_limit: int | None = option(None, "Train on at most N images.", type=int, metavar="N")
    test_limit: int | None = option(
        None, "Test on at most N images, and validate on at most N.", type=int, metavar="N"
    )
    skip_bad: bool = switch("Leave out unreadable images and unknown labels instead of stopping.")
    image_size: int | None = option(
        None,
        "Scale the images to fit N×N pixels (default: at most 64, or what suits the --backbone).",
        type=int,
        metavar="N",
    )
    stretch: bool = switch("Stretch each image to that size instead of padding it with black.")
    pixel_range: tuple[float, float] | None = option(
        None,
        "Take these values for black and white in images of over 8 bits (default: the training images' "
        "lowest and highest).",
        metavar="A,B",
    )
    memory_gb: float = option(
        4.0,
        "Read the images from disk batch by batch if they need more memory than this (default: 4).",
        type=float,
        metavar="GB",
    )
    marine_depth: int = option(
        3, "Use this many levels of Marine-tree, from 1 to 5 (default: 3).", type=int, metavar="N"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("data_dir", "hierarchy", "val_data", "test_data"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, os.path.abspath(os.path.expanduser(path)))
        if (given := self.pixel_range) is not None:
            try:
                black, white = map(float, given.split(",") if isinstance(given, str) else given)
            except (TypeError, ValueError):
                black = white = math.nan
            self._require(
                "pixel_range", -math.inf < black < white < math.inf, "two rising numbers, as in 0,4095"
            )
            object.__setattr__(self, "pixel_range", (black, white))
        for name in ("image_size", "train_limit", "test_limit"):
            self._require(name, getattr(self, name) is None or getattr(self, name) >= 1, "at least 1")
        self._require("group_by", self.group_by != "", "a column or a pattern")
        self._require("test_fraction", 0 < self.test_fraction < 1, "above 0 and below 1")
        self._require("val_fraction", 0 <= (self.val_fraction or 0) < 1, "at least 0 and below 1")
        self._require("marine_depth", 1 <= self.marine_depth <= MARINE_LEVELS, f"from 1 to {MARINE_LEVELS}")
        self._require("memory_gb", self.memory_gb >= 0, "at least 0")

    def for_manifest(self) -> TableOptions:
        """Beside a hierarchy file, the options about columns and rows are that file's alone."""
        return replace(self, levels=None, header_line=None, empty_cells=None) if self.hierarchy else self
