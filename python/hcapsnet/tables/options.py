"""What a user can say about a table, where the file alone leaves a doubt."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from hcapsnet.errors import UsageError

REPEATED_NAMES = ("shared", "distinct")


def option(default: Any, help: str, **flag: Any) -> Any:
    """A field that is also a command-line flag. `flag` holds the other arguments of `add_argument`."""
    return field(default=default, metadata={"help": help, **flag})


def switch(help: str) -> Any:
    """A field that is False unless its flag is given."""
    return option(False, help, action="store_true")


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """How to read a table. Each field is a flag of `hcapsnet train`: `header_line` is `--header-line`.

    Example:
        >>> TableOptions(levels="family,genus").levels
        ('family', 'genus')
    """

    levels: Sequence[str] | None = option(
        None, "Use these columns as the levels, coarsest first. For folders, name the levels.", metavar="A,B"
    )
    repeated_names: str | None = option(
        None, "Say whether a name under two parents is one shared class or two.", choices=REPEATED_NAMES
    )
    encoding: str | None = option(
        None, "Read tables in this encoding, such as cp1250. By default it is detected.", metavar="NAME"
    )
    sheet: str | None = option(None, "Read this sheet of a workbook that has several.", metavar="NAME")
    header_line: int | None = option(
        None, "Take the column names from line N. Pass 0 if there is no header.", type=int, metavar="N"
    )
    missing: Sequence[str] | None = option(
        None, "Treat these words, such as NA,null, as empty cells.", metavar="A,B"
    )
    empty_cells: str | None = option(
        None,
        "Say whether an empty cell is a skipped rank or repeats the cell above it.",
        choices=("skipped", "above"),
    )
    parent_column: str | None = option(
        None, "Read each row as one class, whose parent is in this column.", metavar="NAME"
    )
    lineage_separator: str | None = option(
        None, "Read each label as a whole path, with S between its steps.", metavar="S"
    )
    trust_labels: bool = switch("Accept labels that look like mistakes, such as both Ash and ash.")
    literal: bool = switch(
        "Take the files at face value. Only exact split names and image extensions count, an image is its "
        "first frame over white, a cell is its raw value, and classes with no training image are scored."
    )

    def __post_init__(self) -> None:
        for name in ("levels", "missing"):
            if (words := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(words.split(",") if isinstance(words, str) else words))
        for each in fields(self):
            if choices := each.metadata.get("choices"):
                self._require(each.name, getattr(self, each.name) in (None, *choices), " or ".join(choices))
        self._require("header_line", (self.header_line or 0) >= 0, "at least 0")
        self._require("lineage_separator", self.lineage_separator != "", "at least one character")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, UnicodeError):
            self._require("encoding", False, "a name such as utf-8, cp1250 or shift_jis")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise UsageError(f"--{name.replace('_', '-')} must be {expected}, not {getattr(self, name)!r}")
