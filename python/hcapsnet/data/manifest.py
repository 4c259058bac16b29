"""Manifests: a table with a row for each image, with its path, its labels and perhaps its split."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from hcapsnet.data.checks import whatever_the_spelling
from hcapsnet.data.groups import GROUP_WORDS, group_in
from hcapsnet.data.image_files import FileFinder
from hcapsnet.data.listing import (
    SPLIT_NAMES,
    Entry,
    Listing,
    Problem,
    Sample,
    label_entries,
    look_up,
    spell_out_hierarchy,
)
from hcapsnet.data.options import DataOptions
from hcapsnet.errors import UsageError
from hcapsnet.formatting import counted, some_of
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.tables.level_columns import coarsest_first, likely_levels
from hcapsnet.tables.lineages import split_lineages
from hcapsnet.tables.names import IMAGE_NAME, LEVEL_NAME, SOUNDS_LIKE_A_LEVEL, column_name
from hcapsnet.tables.options import TableOptions
from hcapsnet.tables.paths import filled, label_paths
from hcapsnet.tables.table import Table, read_table

T = TypeVar("T")

_PATH_COLUMNS = ("path", "file", "filename", "filepath", "fname", "image", "image_path")
_IMAGE_ID = re.compile(r"(image|img|photo|file)[ _]?(id|name)|img|photo|id")
_SPLIT_COLUMNS = ("split", "set", "subset")
_SPLIT_FLAG = re.compile(r"is[ _]?(?P<split>val|valid|validation|test|train|training)([ _](image|img|set))?")
_TRUTH = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", ""], False),
}
_LABEL_COLUMNS = ("label", "class")
_STRAYS_SHOWN = 15
_GROUP_COLUMN = re.compile(rf"({GROUP_WORDS})[ _.-]?(id|no|number|name)?")
_FOLD_COLUMN = re.compile(r"(k|cv)?[ _-]?fold")


def list_manifest(path: Path, hierarchy: Hierarchy | None, options: DataOptions) -> Listing:
    """Label each image by its row."""
    reading = options.for_manifest()
    table = read_table(path, reading)
    path_column = _path_column(table)
    asked = set(map(column_name, (*(reading.levels or ()), *(hierarchy.level_names if hierarchy else ()))))
    split_columns, splits = _splits(table, asked, options.ignore_split_flags)
    group_column = column_name(options.group_by or "")
    others = [name for name in table.header if name not in (path_column, group_column, *split_columns)]
    if not others:
        raise UsageError(f"{path} has no column of labels beside {path_column!r}")
    if hierarchy is None:
        labels, by_position = label_paths(table, others, reading), True
    else:
        labels, by_position = _labels_for(hierarchy, table, others, reading)

    names = image_names(table, path_column)
    spellings: dict[Hashable, str] = {}
    groups = (
        [
            spellings.setdefault(whatever_the_spelling(cell), cell)
            for cell in _filled_column(table, group_column)
        ]
        if group_column in table.header
        else [group_in(name, options.group_by)[0] for name in names]
    )
    strays = _misfiled(labels)
    if hierarchy:
        strays = set(look_up(hierarchy, list(strays), 0, by_position)[1])
    elif options.repeated_names or options.trust_labels:
        strays = set()
    files, unclear = _find_files(path, names, options)
    entries = [
        Entry(_with_suffix(name, files[name].suffix), files[name], row.cells, split, group)
        for name, row, split, group in zip(names, labels.rows, splits, groups, strict=True)
        if name in files and row.cells not in strays
    ]
    hierarchy = hierarchy or spell_out_hierarchy(entries, labels.level_names(), options.repeated_names)
    listing = label_entries(entries, hierarchy, by_position=by_position).noting(*labels.notes)
    if lines := [f"{line} ({'/'.join(cells)})" for line, cells, _ in labels.rows if cells in strays]:
        listing = listing.leaving_out(
            f"{counted(len(lines), 'row')} of {path.name} with a class under another parent than its usual "
            f"one: line {some_of(lines, ', line ', count=_STRAYS_SHOWN)}"
        )
    samples, disputes = _without_repeats(listing.samples)
    unasked = [name for name in others if name not in asked and (name,) != labels.header]
    doubts = tuple(_doubts_about_splits(table, unasked, splits, options))
    return replace(listing, samples=samples, problems=(*listing.problems, *unclear, *disputes), doubts=doubts)


def image_names(table: Table, column: str) -> list[str]:
    """A column of paths, with forward slashes even if it was written on Windows."""
    return [name.replace("\\", "/") for name in _filled_column(table, column)]


def _filled_column(table: Table, column: str) -> list[str]:
    cells = table.column(column)
    if "" in cells:
        raise UsageError(f"{table.path}, line {table.rows[cells.index('')].line}: {column!r} is empty")
    return cells


def _misfiled(labels: Table) -> set[tuple[str, ...]]:
    """The rows that put a name under another parent than nearly all of its rows do.

    Those are one or two rows against ten times as many, or any number against a hundred times as many.
    """
    counts = Counter(cells[:end] for _, cells, _ in labels.rows for end in range(2, len(cells) + 1))
    usual = {(len(path), path[-1]): count for path, count in reversed(counts.most_common()) if all(path)}
    rare = {
        path
        for path, count in counts.items()
        if all(path) and count * (10 if count <= 2 else 100) <= usual[len(path), path[-1]]
    }
    return {path for path in counts if any(path[: end + 1] in rare for end in range(len(path)))}


def _doubts_about_splits(
    table: Table, columns: Sequence[str], splits: Sequence[str | None], options: DataOptions
) -> Iterator[str]:
    """Columns that say which images belong apart, though the splits would take no notice of them."""
    is_drawn = not ({"val", "test"} & set(splits) or options.test_data or options.val_data)
    for name in columns:
        values = {row.cells[table.header.index(name)].lower() for row in table.rows}
        is_group = _GROUP_COLUMN.fullmatch(name) or (is_drawn and _FOLD_COLUMN.fullmatch(name))
        if is_group and not options.group_by and len(values) < len(table.rows):
            yield (
                f"{table.path}: some images share a {name!r}, and those would flatter the score if they lay "
                f"on both sides of a split. Pass --group-by {shlex.quote(name)}"
            )
        may_be_split = is_drawn and not (options.ignore_split_flags or SOUNDS_LIKE_A_LEVEL.fullmatch(name))
        if may_be_split and 1 < len(values) <= 3 and values & {"train", "training"}:
            yield (
                f"{table.path}: {name!r} seems to give the split ({some_of(sorted(values))}). "
                "Write its values as train, val and test"
            )


def _find_files(
    manifest: Path, names: list[str], options: DataOptions
) -> tuple[dict[str, Path], list[Problem]]:
    """The file for each name, though a few may be absent, and the names that could mean several."""
    finder = FileFinder(Path(options.data_dir or manifest.parent))
    found = {name: finder.find(name) for name in dict.fromkeys(names)}
    if options.data_dir and not any(found.values()):
        found = finder.find_anywhere(found)
    absent = [name for name, files in found.items() if not files]
    some_exist = len(absent) < len(found)
    if 2 * len(absent) > len(found) and not (some_exist and options.skip_bad):
        raise UsageError(
            f"{manifest}: {len(absent):,} of {counted(len(found), 'image')} cannot be found in "
            f"{finder.root}: {some_of(absent)}. Pass --data-dir with the folder where these paths start"
            + (", or --skip-bad to leave them out" if some_exist else "")
        )
    unclear = [
        Problem([name], f"could be {some_of([os.path.relpath(file, finder.root) for file in files], ' or ')}")
        for name, files in found.items()
        if len(files) > 1
    ]
    return {
        name: (files or [finder.root / name])[0] for name, files in found.items() if len(files) < 2
    }, unclear


def _with_suffix(name: str, suffix: str) -> str:
    """With its extension, a name draws the same split as it does in a folder."""
    return name if name.lower().endswith(suffix.lower()) else name + suffix


def _without_repeats(samples: Sequence[Sample]) -> tuple[list[Sample], list[Problem]]:
    """Keep one of the rows that agree about an image, and none of those that do not."""
    first: dict[Path | int, Sample] = {}
    disputed = {}
    for sample in samples:
        other = first.setdefault(sample.source, sample)
        if (other.label, other.split) != (sample.label, sample.split):
            what = "labels" if other.label != sample.label else "splits"
            disputed[sample.source] = Problem([sample.name], f"listed more than once, with different {what}")
    return [sample for source, sample in first.items() if source not in disputed], list(disputed.values())


def _path_column(table: Table) -> str:
    with_images = [
        name
        for index, name in enumerate(table.header)
        if 2 * sum(bool(IMAGE_NAME.fullmatch(row.cells[index])) for row in table.rows) > len(table.rows)
    ]
    named = [name for name in _PATH_COLUMNS if name in (with_images or table.header)]
    unnamed = with_images or list(filter(_IMAGE_ID.fullmatch, table.header))
    if not named and len(unnamed) != 1:
        raise UsageError(
            f"{table.path}: cannot tell which column ({some_of(table.header)}) holds the image paths; "
            "name it 'path'. If this is a hierarchy file, give the image folder as the data and this file "
            "as --hierarchy"
        )
    return (named or unnamed)[0]


def _labels_for(
    hierarchy: Hierarchy, table: Table, columns: list[str], options: TableOptions
) -> tuple[Table, bool]:
    """The columns that name classes of a given hierarchy, and whether each is in its level's place."""
    chosen = list(map(column_name, options.levels or ()))
    if chosen and set(chosen) <= set(columns):
        columns = likely = chosen
    else:
        likely = list(coarsest_first(likely_levels(table, columns)).header)
    levels = list(map(column_name, hierarchy.level_names))
    matching = [name for name in levels if name in columns]
    if levels[-1] in matching or set(likely) <= set(matching):
        labels = filled(table.class_names(matching), options.empty_cells)
        cells = (
            [row.cells[matching.index(n)] if n in matching else "" for n in levels] for row in labels.rows
        )
        return labels.with_cells(levels, cells), True

    label = [name for name in _LABEL_COLUMNS if name in columns and name not in levels][:1]
    labels = table.class_names(matching + label if label else likely)
    names = {name for row in labels.rows for name in row.cells}
    if 2 * sum(any(hierarchy.find(n, name) for n in range(len(levels))) for name in names) <= len(names):
        labels = split_lineages(labels, options)
    return filled(labels, options.empty_cells), False


def _splits(
    table: Table, levels: Collection[str], ignore_flags: bool
) -> tuple[list[str], Sequence[str | None]]:
    """The columns that give the split, and each row's."""
    for name in _SPLIT_COLUMNS:
        if name in table.header:
            return [name], _meanings(table, name, SPLIT_NAMES, "train, val or test")
    if ignore_flags:
        return [], [None] * len(table.rows)
    columns = [name for name in table.header if name not in levels and not LEVEL_NAME.fullmatch(name)]
    for name in columns:
        found = {SPLIT_NAMES.get(cell.lower()) for cell in table.column(name)}
        if None not in found and len(found) > 1:
            return [name], _meanings(table, name, SPLIT_NAMES, "train, val or test")

    flags = {name: SPLIT_NAMES[flag["split"]] for name in columns if (flag := _SPLIT_FLAG.fullmatch(name))}
    splits = ["test" if "train" in flags.values() else "train"] * len(table.rows)
    for name in sorted(flags, key=lambda name: ("train", "val", "test").index(flags[name])):
        marks = _meanings(table, name, _TRUTH, "true or false")
        splits = [flags[name] if mark else split for split, mark in zip(splits, marks, strict=True)]
    # An `is_valid` that is true throughout speaks of the image's quality.
    return list(flags), splits if "train" in splits else [None] * len(splits)


def _meanings(table: Table, column: str, words: Mapping[str, T], expected: str) -> list[T]:
    cells = table.column(column)
    for row, cell in zip(table.rows, cells, strict=True):
        if cell.lower() not in words:
            raise UsageError(f"{table.path}, line {row.line}: {column!r} must be {expected}, not {cell!r}")
    return [words[cell.lower()] for cell in cells]
