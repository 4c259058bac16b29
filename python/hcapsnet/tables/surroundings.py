"""Tell a table from what people write around it: titles above, totals and remarks below."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from hcapsnet.errors import UsageError
from hcapsnet.formatting import some_of
from hcapsnet.tables.names import IMAGE_NAME, LEVEL_NAME, column_name
from hcapsnet.tables.options import TableOptions
from hcapsnet.tables.rows import Row

_OTHER_COLUMN_NAME = re.compile(
    r"(image|file)?[ _]?(path|name)|file|fname|image|split|id|child|parent([ _]?id)?|lineage"
)
# In a table of one column, other familiar words, such as "top", may as well be the first class.
_LONE_COLUMN_NAMES = ("class", "label", "category", "lineage")
_CAPTION = re.compile(r"\d{4}|.*\d[-./]\d+[-./]\d.*|.*:")  # a year, a date, or "Exported:"
_TOTAL = re.compile(
    r"((?P<group>.+ |sub-?)?totals?( \w+)?|sum|count|summe|gesamt|totale|totaal|итого|всего|合计|总计|合計)"
    r":?\s*(?P<figure>\d[\d,.]*( \w+)?)?",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"\d[\d,. ]*(%|\w*)|=.*")
_REMARK = re.compile(r"(#|\*|//) .*|[^:]+: .*|\(?\d+ \w+( \w+)?\)?")
_WIDE_TITLES = 3  # how many rows that look like a header may stand above the real one


def find_header(path: Path, rows: list[Row], options: TableOptions) -> tuple[Row, list[Row], tuple[str, ...]]:
    """The header, the rows below it, and a note if in doubt.

    The header is the first row that is no title, unless one near it plainly names columns. A table without
    one gets the columns `column1`, `column2` and so on, on line 0.
    """
    if options.header_line:
        if options.header_line not in (lines := [row.line for row in rows]):
            raise UsageError(f"{path} has no row on line {options.header_line}, which --header-line names")
        header, *body = rows[lines.index(options.header_line) :]
        return header, body, ()

    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    width = max(widths, key=lambda width: (widths[width], width)) if widths.total() > 1 else 1
    first = next((n for n in range(len(rows) - 1) if not _is_title(rows[n], rows[n + 1], width)), 0)
    near = [first, *range(min(first + _WIDE_TITLES + 1, len(rows) - 1))]
    place = next((n for n in near if _names_columns(rows[n], rows[n + 1 :], width)), first)
    header, *body = rows[place:]
    if options.header_line == 0 or _is_data(header, options.lineage_separator):
        starts = (n for n, row in enumerate(rows) if _is_data(row, options.lineage_separator))
        body = rows if options.header_line == 0 else rows[next(starts) :]
        return Row(0, tuple(f"column{n + 1}" for n in range(max(len(row.cells) for row in body)))), body, ()

    _refuse_data_as_header(path, header, body, rows[:place])
    is_plain = _familiar_names(header.cells) or any(map(IMAGE_NAME.fullmatch, rows[-1].cells))
    if is_plain and place <= first and not any(len(row.cells) >= width > 1 for row in rows[:place]):
        return header, body, ()
    note = (
        f"{path.name}: line {header.line} was read as the header ({some_of(header.cells)}). "
        "If it is not, pass --header-line with the right line, or with 0 for no header."
    )
    return header, body, (note,)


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


def _is_data(row: Row, lineage_separator: str | None) -> bool:
    """Whether a row names an image, or is a lineage such as `animal > bird`."""
    steps = row.cells[0].split(lineage_separator or ">")
    is_lineage = len(row.cells) == 1 < len(steps) and not _familiar_names(steps)
    return is_lineage or any(map(IMAGE_NAME.fullmatch, row.cells))


def _names_columns(row: Row, below: list[Row], width: int) -> bool:
    """Whether a row holds familiar names of columns, which do not come back as data."""
    if width == 1:
        return column_name(row.cells[0]) in _LONE_COLUMN_NAMES
    return _familiar_names(row.cells) > 1 and _familiar_names(set(row.cells) - set(_echoes(row, below))) > 1


def _echoes(header: Row, body: list[Row]) -> dict[str, int]:
    """The cells of a header that come back in their own column, each with a line on which it does."""
    return {
        cell: line
        for line, cells, _ in reversed(body)
        for cell, name in zip(cells, header.cells, strict=False)
        if cell and cell == name and not is_repeated_header(cells, header)
    }


def is_repeated_header(cells: tuple[str, ...], header: Row) -> bool:
    """Files that were joined together repeat their header."""
    return list(map(str.lower, cells)) == list(map(str.lower, header.cells))


def _refuse_data_as_header(path: Path, header: Row, body: list[Row], titles: list[Row]) -> None:
    if (echoes := _echoes(header, body)) and not _familiar_names(set(header.cells) - set(echoes)):
        cell = min(echoes, key=echoes.__getitem__)
        lineages = (
            f". If line {titles[-1].line} heads one column of lineages, pass --lineage-separator"
            if titles and len(titles[-1].cells) == 1
            else ""
        )
        raise UsageError(
            f"{path}, line {header.line} looks like data, not a header: {cell!r} is also on line "
            f"{echoes[cell]}. Pass --header-line with the header's line, or with 0 for no header{lineages}"
        )


def _familiar_names(cells: Iterable[str]) -> int:
    names = map(column_name, cells)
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
