"""Write CSV whose text stays text."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TextIO

# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_KEPT_AS_TEXT = re.compile(
    r"\s*[=+\-@].*|[\t\r\n'].*|[\s.,:/$\d-]*\d(e[+-]?\d+|[.%])?\s*|true|false", re.IGNORECASE | re.DOTALL
)


def write_csv(stream: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write CSV, row by row, in which every `str` cell stays text when a spreadsheet opens it.

    Text that would be run (`=1+1`) or converted (`007`) gets a leading apostrophe. Pass numbers as
    numbers, and None for an empty cell.
    """
    # All text is quoted, since many spreadsheets would otherwise split it at a semicolon or a tab.
    csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and _NOT_KEPT_AS_TEXT.fullmatch(cell) else cell for cell in row]
        for row in chain([header], rows)
    )
