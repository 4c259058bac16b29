"""CSV manifests: a row for each image, with its path, its labels and perhaps its split."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from hcapsnet.data.images import is_image_name
from hcapsnet.data.listing import SPLIT_NAMES, Entry, Listing, Sample, label_entries
from hcapsnet.errors import UsageError
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.tables import Row, Table, read_table, select_levels

_PATH_COLUMNS = ("path", "file", "filename", "filepath", "fname", "image", "image_path")
_SPLIT_COLUMNS = ("split", "set", "subset")
_LABEL_COLUMNS = ("label", "class")


def list_manifest(
    path: Path, root: Path, hierarchy: Hierarchy | None, levels: Sequence[str] | None
) -> Listing:
    """Read a manifest whose relative paths start at `root`."""
    table = read_table(path)
    files = _path_column(path, table)
    splits = next((table.header.index(name) for name in _SPLIT_COLUMNS if name in table.header), None)
    others = [column for column in range(len(table.header)) if column not in (files, splits)]
    if not others:
        raise UsageError(f"{path} has no column of labels beside {table.header[files]!r}")
    rest = Table(
        tuple(table.header[column] for column in others),
        [Row(line, tuple(cells[column] for column in others)) for line, cells in table.rows],
    )
    if hierarchy is None:
        labels = select_levels(path, rest, levels)
        class_names, level_names = [row.cells for row in labels.rows], labels.header
    else:
        class_names, level_names = _names_for(hierarchy, path, rest, levels)

    entries = []
    for row, names in zip(table.rows, class_names, strict=True):
        name = row.cells[files].replace("\\", "/")
        if not name:
            raise UsageError(f"{path}, line {row.line}: the column {table.header[files]!r} is empty")
        entries.append(Entry(name, root / name, names, None if splits is None else _split(path, row, splits)))
    if not any(map(any, class_names)):
        raise UsageError(f"{path} gives no image a label")
    listing = label_entries(entries, hierarchy, level_names or None)
    drop_repeats(listing)
    return listing


def drop_repeats(listing: Listing) -> None:
    """Keep one of the rows that agree about an image, and none of those that do not."""
    first: dict[Path | int, Sample] = {}
    disputed = {}
    for sample in listing.samples:
        other = first.setdefault(sample.source, sample)
        if (other.label, other.split) != (sample.label, sample.split):
            what = "labels" if other.label != sample.label else "splits"
            disputed[sample.source] = f"{sample.name}: listed more than once, with different {what}"
    listing.samples = [sample for source, sample in first.items() if source not in disputed]
    listing.problems += disputed.values()


def _path_column(path: Path, table: Table) -> int:
    if any(map(is_image_name, table.header)):
        raise UsageError(
            f"{path} has no header: add a first row that names the columns, such as path,family,genus"
        )
    with_images = [
        name
        for column, name in enumerate(table.header)
        if 2 * sum(is_image_name(row.cells[column]) for row in table.rows) > len(table.rows)
    ]
    named = [name for name in _PATH_COLUMNS if name in (with_images or table.header)]
    if not named and len(with_images) != 1:
        raise UsageError(
            f"{path}: cannot tell which column holds the image paths ({', '.join(table.header)}); name it 'path'. "
            "If this is a hierarchy file, give the image folder as the data and this file as --hierarchy"
        )
    return table.header.index((named or with_images)[0])


def _names_for(
    hierarchy: Hierarchy, path: Path, table: Table, levels: Sequence[str] | None
) -> tuple[list[tuple[str, ...]], tuple[str, ...]]:
    """Each row's class names; and the level names, if the columns say which level each name is on."""
    if matching := [name for name in hierarchy.level_names if name in table.header]:
        cells = (
            dict(zip(matching, row.cells, strict=True)) for row in select_levels(path, table, matching).rows
        )
        return [
            tuple(row.get(name, "") for name in hierarchy.level_names) for row in cells
        ], hierarchy.level_names
    columns = [name for name in _LABEL_COLUMNS if name in table.header][:1] or levels
    return [row.cells for row in select_levels(path, table, columns).rows], ()


def _split(path: Path, row: Row, column: int) -> str:
    if (split := SPLIT_NAMES.get(row.cells[column].lower())) is None:
        raise UsageError(
            f"{path}, line {row.line}: the split must be train, val or test, not {row.cells[column]!r}"
        )
    return split
