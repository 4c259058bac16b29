"""Image folders: nested, or flat beside a hierarchy, with or without train, val and test on top."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from hcapsnet.data.image_files import walk_images
from hcapsnet.data.listing import SPLIT_NAMES, Entry, Listing, label_entries, spell_out_hierarchy
from hcapsnet.data.options import DataOptions
from hcapsnet.errors import UsageError
from hcapsnet.formatting import counted
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.tables.names import clean_name, default_level_names


def list_folder(root: Path, hierarchy: Hierarchy | None, options: DataOptions) -> Listing:
    """Label each image by the folders that it is in."""
    files = [(path, path.parts[len(root.parts) :]) for path in walk_images(root)]
    tops = {parts[0] for _, parts in files if len(parts) > 1}
    has_splits = _are_splits(tops)

    entries = []
    for path, parts in files:
        folders = parts[1:-1] if has_splits else parts[:-1]
        split = SPLIT_NAMES.get(parts[0].lower()) if has_splits else None
        if folders and (split or not has_splits):
            entries.append(Entry("/".join(parts), path, tuple(map(clean_name, folders)), split))
    if not entries:
        found = "its images are not in class folders" if files else "it holds no images"
        raise UsageError(f"cannot use {root}: {found}. Expected a folder for each class, such as bird/1.jpg")

    if hierarchy is None or not _has_a_class_named_train(hierarchy):
        _refuse_buried_splits(root, entries)
    if hierarchy is None:
        depth = max(len(entry.class_names) for entry in entries)
        level_names = [clean_name(name).lower() for name in options.levels or default_level_names(depth)]
        if not len(level_names) == len(set(filter(None, level_names))) == depth:
            raise UsageError(
                f"{root} has {counted(depth, 'level')} of class folders, "
                f"so --levels needs {counted(depth, 'different name')}"
            )
        hierarchy = spell_out_hierarchy(entries, level_names, options.repeated_names)
    listing = label_entries(entries, hierarchy)
    if outside := len(files) - len(entries):
        return listing.noting(f"Images outside the class folders, ignored: {outside}.")
    return listing


def _refuse_buried_splits(root: Path, entries: list[Entry]) -> None:
    """Archives often unpack into one more folder, and `train` and `test` would then become classes."""
    splits: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for folders in {tuple(entry.name.split("/")[:-1]) for entry in entries}:
        for depth, name in enumerate(folders):
            if depth and name.lower() in SPLIT_NAMES:
                splits[folders[:depth]].add(SPLIT_NAMES[name.lower()])
    for parent, found in sorted(splits.items()):
        if "train" in found and len(found) > 1:
            raise UsageError(
                f"{root.joinpath(*parent)} holds splits ({', '.join(sorted(found))}), which must be the top "
                "folders of the data. Name that folder as the data, or move the splits to the top"
            )


def _has_a_class_named_train(hierarchy: Hierarchy) -> bool:
    return any(SPLIT_NAMES.get(name.lower()) == "train" for names in hierarchy.classes for name in names)


def _are_splits(tops: set[str]) -> bool:
    """Whether the top folders are splits. A lone `train` among other folders is a class of vehicle."""
    splits = [SPLIT_NAMES.get(top.lower()) for top in tops]
    return all(splits) or len(set(filter(None, splits))) > 1
