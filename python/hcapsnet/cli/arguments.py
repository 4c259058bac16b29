"""Options that several commands share."""

import argparse
from collections.abc import Collection
from typing import Any

from hcapsnet.errors import UsageError
from hcapsnet.tables.options import EMPTY_CELLS, REPEATED_NAMES

DEVICE_HELP = "cpu, cuda or cuda:N (default: a GPU if there is one)"

# One for each field of DataOptions.
_DATA_FLAGS: dict[str, dict[str, Any]] = {
    "data_dir": {"metavar": "DIR", "help": "a built-in dataset's files, or where a manifest's paths start"},
    "hierarchy": {"metavar": "FILE", "help": "a table with a column for each level, coarsest first"},
    "repeated_names": {"choices": REPEATED_NAMES, "help": "is a name under two parents one class, or two?"},
    "levels": {"metavar": "A,B", "help": "the columns that are levels, coarsest first"},
    "encoding": {"metavar": "NAME", "help": "of a table that is not Unicode, such as cp1250"},
    "sheet": {"metavar": "NAME", "help": "of a workbook that has several"},
    "header_line": {"type": int, "metavar": "N", "help": "the line of a table that names its columns"},
    "missing": {"metavar": "A,B", "help": "words that stand for an empty cell, such as NA,null"},
    "empty_cells": {"choices": EMPTY_CELLS, "help": "is an empty cell a skipped rank, or the cell above?"},
    "parent_column": {"metavar": "NAME", "help": "each row names one class, and this column its parent"},
    "lineage_separator": {"metavar": "S", "help": "a cell holds a whole path, with S between its steps"},
    "pixel_range": {"metavar": "A,B", "help": "black and white in images of over 8 bits (default: measured)"},
    "image_size": {"type": int, "metavar": "N", "help": "scale images to N×N (default: at most 64)"},
    "test_fraction": {"type": float, "metavar": "F", "help": "share to test on if there is no split (0.2)"},
    "val_fraction": {"type": float, "metavar": "F", "help": "share of train to validate on after each epoch"},
    "split_seed": {"type": int, "metavar": "S", "help": "seed of those splits (0)"},
    "ignore_split_flags": {"action": "store_true", "help": "a column such as is_valid gives no split"},
    "train_limit": {"type": int, "metavar": "N", "help": "use at most N training images"},
    "test_limit": {"type": int, "metavar": "N", "help": "use at most N test images, and N to validate"},
    "skip_bad": {"action": "store_true", "help": "leave out unreadable images and unknown labels"},
    "marine_depth": {"type": int, "metavar": "N", "help": "levels of Marine-tree to use, 1 to 5 (3)"},
    "memory_gb": {"type": float, "metavar": "GB", "help": "stream images that decode to more than this (4)"},
}


def add_data_arguments(parser: argparse.ArgumentParser, only: Collection[str] = _DATA_FLAGS) -> None:
    group = parser.add_argument_group("data")
    for name in only:
        group.add_argument("--" + name.replace("_", "-"), default=None, **_DATA_FLAGS[name])


def data_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The fields of DataOptions that the user gave."""
    return {name: value for name in _DATA_FLAGS if (value := getattr(arguments, name, None)) is not None}


def add_device_arguments(parser: argparse.ArgumentParser, backend: str | None = "auto") -> None:
    parser.add_argument("--device", help=DEVICE_HELP)
    parser.add_argument(
        "--backend",
        choices=("auto", "native", "reference"),
        default=backend,
        help="routing code: native kernels, or plain PyTorch (default: auto)",
    )


def add_settings_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change any recipe or architecture field, such as width=0.5; may be repeated",
    )


def settings(arguments: argparse.Namespace) -> dict[str, Any]:
    found = {}
    for assignment in arguments.set:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise UsageError(f"--set takes KEY=VALUE, not {assignment!r}")
        found[name.strip().replace("-", "_")] = value
    return found
