"""Image folders: nested, or flat beside a hierarchy, with or without train, val and test on top."""

from __future__ import annotations

from pathlib import Path

from hcapsnet.data.images import walk_images
from hcapsnet.data.labels import default_level_names
from hcapsnet.data.listing import SPLIT_NAMES, Entry, Listing, label_entries
from hcapsnet.errors import UsageError
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.tables import clean_name


def list_folder(root: Path, hierarchy: Hierarchy | None) -> Listing:
    """Label each image by the folders that it is in."""
    files = [(path, path.parts[len(root.parts) :]) for path in walk_images(root)]
    tops = {parts[0] for _, parts in files if len(parts) > 1}
    has_splits = _are_splits(root, tops, hierarchy)

    entries = []
    for path, parts in files:
        folders = parts[1:-1] if has_splits else parts[:-1]
        split = SPLIT_NAMES.get(parts[0].lower()) if has_splits else None
        if folders and (split or not has_splits):
            entries.append(Entry("/".join(parts), path, tuple(map(clean_name, folders)), split))
    if not entries:
        found = "its images are not in class folders" if files else "it holds no images"
        raise UsageError(f"cannot use {root}: {found}. Expected a folder for each class, such as bird/1.jpg")

    depth = max(len(entry.class_names) for entry in entries)
    listing = label_entries(entries, hierarchy, None if hierarchy else default_level_names(depth))
    if outside := len(files) - len(entries):
        listing.notes.append(f"Images outside the class folders, ignored: {outside}.")
    return listing


def _are_splits(root: Path, tops: set[str], hierarchy: Hierarchy | None) -> bool:
    """Whether the top folders are splits. A lone `train` among other folders is a class of vehicle."""
    splits = {SPLIT_NAMES[top.lower()] for top in tops if top.lower() in SPLIT_NAMES}
    others = sorted(top for top in tops if top.lower() not in SPLIT_NAMES)
    if others and len(splits) > 1 and hierarchy is None:
        raise UsageError(
            f"{root} holds {', '.join(others[:3])} beside its split folders ({', '.join(sorted(splits))}). "
            "Move those images into a split, or out of the dataset"
        )
    return len(splits) > 1 or (bool(splits) and not others)
