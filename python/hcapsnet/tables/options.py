"""What a user can say about a table, where the file alone leaves a doubt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hcapsnet.errors import UsageError

REPEATED_NAMES = ("shared", "distinct")
EMPTY_CELLS = ("skipped", "above")


@dataclass(frozen=True)
class TableOptions:
    """Messages name each field as its command-line flag: `header_line` is `--header-line`."""

    levels: Sequence[str] | None = None  # the columns that are levels, coarsest first ("a,b" works too)
    repeated_names: str | None = None  # "shared" or "distinct": a name under two parents
    encoding: str | None = None  # of a text file, by any name that Python knows
    sheet: str | None = None  # of a workbook that has several
    header_line: int | None = None  # from 1
    missing: Sequence[str] | None = None  # words that stand for an empty cell ("NA,null" works too)
    empty_cells: str | None = None  # "skipped" or "above": an empty cell before a filled one
    parent_column: str | None = None  # each row names one class, and here its parent
    lineage_separator: str | None = None  # one cell holds a whole path, divided by this

    def __post_init__(self) -> None:
        for field in ("levels", "missing"):
            if (words := getattr(self, field)) is not None:
                object.__setattr__(self, field, tuple(words.split(",") if isinstance(words, str) else words))
        if self.repeated_names not in (None, *REPEATED_NAMES):
            raise UsageError(f"--repeated-names must be 'shared' or 'distinct', not {self.repeated_names!r}")
        if self.empty_cells not in (None, *EMPTY_CELLS):
            raise UsageError(f"--empty-cells must be 'skipped' or 'above', not {self.empty_cells!r}")
        if self.header_line is not None and self.header_line < 1:
            raise UsageError(f"--header-line must be at least 1, not {self.header_line!r}")
        if self.lineage_separator == "":
            raise UsageError("--lineage-separator must be at least one character")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, UnicodeError) as error:
            raise UsageError(
                f"--encoding must be a name such as utf-8, cp1250 or shift_jis, not {self.encoding!r}"
            ) from error
