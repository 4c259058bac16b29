"""Write CSV that holds names exactly and is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TextIO

# What a spreadsheet would run as a formula: text that starts with one of these signs, but for a plain number.
_FORMULA = re.compile(r"(?![+-]\d*(\.\d*)?\Z)\s*[=+\-@＝＋－＠]")


def write_csv(stream: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write CSV row by row. Text stays exact, except that a formula such as `=1+1` gets a leading apostrophe.

    Pass numbers as numbers, and None for an empty cell.
    """
    # All text is quoted, since many spreadsheets would otherwise split it at a semicolon or a tab.
    csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]
        for row in chain([header], rows)
    )
