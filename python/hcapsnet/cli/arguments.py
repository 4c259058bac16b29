"""Options that several commands share."""

import argparse
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from hcapsnet.data import DataOptions
from hcapsnet.errors import UsageError
from hcapsnet.tables.options import TableOptions

DEVICE_HELP = "Run on cpu, cuda or cuda:N (default: a GPU if there is one)."

_DATA_FLAGS = {field.name: field.metadata for field in fields(DataOptions)}
_TABLE_FLAGS = [field.name for field in fields(TableOptions)]


def add_data_arguments(parser: argparse.ArgumentParser, only: Collection[str] = _DATA_FLAGS) -> None:
    """A flag for each of these fields of DataOptions."""
    data, reading = parser.add_argument_group("data"), parser.add_argument_group("reading tables and labels")
    for name in only:
        group = reading if name in _TABLE_FLAGS else data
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
        help="Route with the native kernels or with the plain PyTorch reference (default: auto).",
    )


def add_settings_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="Change a field of the recipe or the architecture, as in width=0.5. This may be repeated.",
    )


def settings(arguments: argparse.Namespace) -> dict[str, Any]:
    found = {}
    for assignment in arguments.set:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise UsageError(f"--set takes KEY=VALUE, not {assignment!r}")
        found[name.strip().replace("-", "_")] = value
    return found
