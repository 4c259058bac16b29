"""Tell a table from what people write around it: titles above, totals and remarks below."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

from hcapsnet.errors import UsageError
from hcapsnet.formatting import some_of
from hcapsnet.tables.names import LEVEL_NAME, column_name
from hcapsnet.tables.rows import Row

_OTHER_COLUMN_NAME = re.compile(
    r"(image|file)?[ _]?(path|name)|file|fname|image|split|id|child|parent([ _]?id)?|lineage"
)
# In a table of one column, other familiar words, such as "top", may as well be the first class.
_LONE_COLUMN_NAMES = ("class", "label", "category", "lineage")
_CAPTION = re.compile(r"\d{4}|.*\d[-./]\d+[-./]\d.*|.*:")  # a year, a date, or "Exported:"
_FILE_NAME = re.compile(r".+\.[a-z][a-z0-9]{1,3}", re.IGNORECASE)
_TOTAL = re.compile(
    r"((?P<group>.+ |sub-?)?totals?( \w+)?|sum|count|summe|gesamt|totale|totaal|итого|всего|合计|总计|合計)"
    r":?\s*(?P<figure>\d[\d,.]*( \w+)?)?",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"\d[\d,. ]*(%|\w*)|=.*")
_REMARK = re.compile(r"(#|\*|//) .*|[^:]+: .*|\(?\d+ \w+( \w+)?\)?")
_WIDE_TITLES = 3  # how many rows that look like a header may stand above the real one


def find_header(path: Path, rows: list[Row], header_line: int | None) -> tuple[int, tuple[str, ...]]:
    """The first row that is no title, unless one near it plainly names columns; and a note if in doubt."""
    if header_line is not None:
        if header_line not in (lines := [row.line for row in rows]):
            raise UsageError(f"{path} has no row on line {header_line}, which --header-line names")
        return lines.index(header_line), ()

    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    width = max(widths, key=lambda width: (widths[width], width)) if widths.total() > 1 else 1
    first = next((n for n in range(len(rows) - 1) if not _is_title(rows[n], rows[n + 1], width)), 0)
    near = [first, *range(min(first + _WIDE_TITLES + 1, len(rows) - 1))]
    place = next((n for n in near if _names_columns(rows[n], rows[n + 1 :], width)), first)
    header = rows[place]
    is_plain = _familiar_names(header) or any(_FILE_NAME.fullmatch(cell) for cell in rows[-1].cells)
    if is_plain and place <= first and not any(len(row.cells) >= width > 1 for row in rows[:place]):
        return place, ()
    return place, (
        f"{path.name}: line {header.line} was read as the header ({some_of(header.cells)}). "
        "If it is not, add a header or pass --header-line.",
    )


def without_totals(path: Path, body: list[Row]) -> tuple[list[Row], tuple[str, ...]]:
    """The rows less totals and comments, with a note on those, and on a last row that may be one."""
    labels = Counter(map(_label, body))
    kept: list[Row] = []
    left_out = []
    for row in body:
        is_comment = len(row.cells) == 1 and row.cells[0].startswith("# ")
        if is_comment or _is_total(row, closes=row is body[-1] and labels[_label(row)] == 1):
            left_out.append(f"line {row.line} ({_label(row)})")
        else:
            kept.append(row)
    notes = [f"{path.name}: left out as totals or comments: {some_of(left_out)}."] if left_out else []
    if len(kept) > 1 and labels[_label(kept[-1])] == 1:
        notes += _doubt_about_last_row(path, kept)
    return kept, tuple(notes)


def _is_title(row: Row, below: Row, width: int) -> bool:
    if len(row.cells) < width or (width > 2 and sum(map(bool, row.cells)) == 1):
        return True
    if row.cells[0].startswith("# ") or (row.is_spaced and not below.is_spaced and below.line > row.line + 1):
        return True
    # "Group:,Species:" and "group,2024" are headers.
    has_colons = width > 1 and all(cell.endswith(":") for cell in row.cells)
    has_level = not row.is_spaced and any(LEVEL_NAME.fullmatch(cell.lower()) for cell in row.cells)
    return any(map(_CAPTION.fullmatch, row.cells)) and not (has_colons or has_level)


def _names_columns(row: Row, below: list[Row], width: int) -> bool:
    """Whether a row holds familiar names of columns, which do not come back as data."""
    if width == 1:
        return column_name(row.cells[0]) in _LONE_COLUMN_NAMES
    pairs = (zip(row.cells, other.cells, strict=False) for other in below if other.cells != row.cells)
    return _familiar_names(row) > 1 and not any(a and a == b for cells in pairs for a, b in cells)


def _familiar_names(row: Row) -> int:
    names = map(column_name, row.cells)
    return sum(bool(LEVEL_NAME.fullmatch(name) or _OTHER_COLUMN_NAME.fullmatch(name)) for name in names)


def _label(row: Row) -> str:
    return next(filter(None, row.cells))


def _is_total(row: Row, *, closes: bool) -> bool:
    label, *rest = filter(None, row.cells)
    total = _TOTAL.fullmatch(label)
    if not total or not (rest or total["figure"]) or not all(map(_FIGURE.fullmatch, rest)):
        return False
    return closes or (bool(total["group"]) and label.lower().endswith("total"))


def _doubt_about_last_row(path: Path, body: list[Row]) -> list[str]:
    *above, last = body
    label = _label(last)
    is_alone = len(last.cells) == 1 < min(len(row.cells) for row in above)
    is_set_apart = last.line - above[-1].line > 1 and above[-1].line - above[0].line == len(above) - 1 > 0
    if is_alone and is_set_apart:
        raise UsageError(
            f"{path}, line {last.line}: {label!r} stands alone below the table. Delete it if "
            "it is a remark, or the empty row above it if it is data"
        )
    counts_the_rows = last.cells[-1] == str(len(above)) and not above[-1].cells[-1].isdigit()
    if counts_the_rows or _TOTAL.fullmatch(label) or (len(last.cells) == 1 and _REMARK.fullmatch(label)):
        return [f"{path.name}: line {last.line} ({label}) was read as data. Delete it if it is a remark."]
    return []
