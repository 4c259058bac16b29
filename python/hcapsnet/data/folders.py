"""Image folders: nested, or flat beside a hierarchy, with or without train, val and test on top."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hcapsnet.data.groups import GROUP_WORDS, group_in
from hcapsnet.data.image_files import ignored_files, list_files
from hcapsnet.data.listing import SPLIT_NAMES, Entry, Listing, label_entries, spell_out_hierarchy
from hcapsnet.data.options import DataOptions
from hcapsnet.errors import UsageError
from hcapsnet.formatting import counted, some_of
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.tables.names import clean_name, default_level_names

_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id|idation)?|dev|eval(?:uation)?)"
    r"|(?P<test>test(?:ing)?|hold_?out))(?:ing|set|data|images)?(?![a-z])"
)
_DERIVED = re.compile(
    r"(mask|map|thumb|thumbnail|annotation|label|segmentation|preview)s?|depth|seg(mented)?|gt"
)
_ONE_GROUP = re.compile(rf"({GROUP_WORDS}|p|fold)[ _-]?\d+")

_Folders = set[tuple[str, ...]]  # the names from the root down to each folder that holds images


def list_folder(root: Path, hierarchy: Hierarchy | None, options: DataOptions) -> Listing:
    """Label each image by the folders that it is in."""
    images, others = list_files(root, options.literal)
    files = [(path, path.parts[len(root.parts) :]) for path in images]
    all_folders = {parts[:-1] for _, parts in files if len(parts) > 1}
    splits = _splits(root, all_folders, options.literal)

    entries, outside = [], []
    for path, parts in files:
        name, top, folders = "/".join(parts), parts[0], parts[1 if splits else 0 : -1]
        if splits and folders[:1] == (top,) and top.lower() not in SPLIT_NAMES:  # as archives unpack
            folders = folders[1:]
        if not folders or (splits and top not in splits):
            outside.append(name)
            continue
        group, own_folder = group_in(name, options.group_by)
        classes = [part for n, part in enumerate(folders, len(parts) - 1 - len(folders)) if n != own_folder]
        entries.append(Entry(name, path, tuple(map(clean_name, classes or folders)), splits.get(top), group))
    if not entries:
        found = "its images are not in class folders" if files else "it holds no images"
        raise UsageError(f"cannot use {root}: {found}. Expected a folder for each class, such as bird/1.jpg")

    if hierarchy is None or not _has_a_class_named_train(hierarchy):
        _refuse_buried_splits(root, {f for f in all_folders if f[0] in splits or not splits}, options.literal)
    doubts = [] if splits else list(_doubts_about_splits(root, all_folders))
    known = {name for row in hierarchy.name_rows() for name in row} if hierarchy else set()
    unknown = {entry.class_names for entry in entries if not known.issuperset(entry.class_names)}
    doubts += _doubts_about_subfolders(root, unknown)
    if hierarchy is None:
        depth = max(len(entry.class_names) for entry in entries)
        level_names = list(map(clean_name, options.levels or default_level_names(depth)))
        if not len(level_names) == len({name.lower() for name in level_names if name}) == depth:
            raise UsageError(
                f"{root} has {counted(depth, 'level')} of class folders, "
                f"so --levels needs {counted(depth, 'different name')}"
            )
        hierarchy = spell_out_hierarchy(entries, level_names, options.repeated_names)
    left_out = ignored_files(others)
    if outside:
        left_out += (f"{counted(len(outside), 'image')} outside the class folders: {some_of(outside)}",)
    return replace(label_entries(entries, hierarchy), doubts=tuple(doubts), left_out=left_out)


def _split_in(name: str) -> str | None:
    """The split that a name such as `training_set` or `val2017` speaks of."""
    return found.lastgroup if (found := _SPLIT_WORD.search(name.lower())) else None


def _splits(root: Path, folders: _Folders, literal: bool) -> dict[str, str]:
    """The split of each top folder that is one. A lone `train` among other folders is a class of vehicle."""
    tops = sorted({names[0] for names in folders})
    # `bullet_train` and `test_tube` are classes, unless the first of them holds class folders.
    is_loose = not literal and any(len(names) > 1 and _split_in(names[0]) == "train" for names in folders)
    splits = {
        top: split for top in tops if (split := (_split_in if is_loose else SPLIT_NAMES.get)(top.lower()))
    }
    if len(splits) < len(tops) and len(set(splits.values())) < 2:
        return {}
    for top, split in splits.items():
        if top.lower() not in SPLIT_NAMES and list(splits.values()).count(split) > 1:
            raise UsageError(
                f"cannot tell which folder of {root} is the {split} split: "
                f"{some_of([name for name in splits if splits[name] == split], ' or ')}. Move the others away"
            )
    return splits


def _refuse_buried_splits(root: Path, folders: _Folders, literal: bool) -> None:
    """Archives often unpack into one more folder, and `train` and `test` would then become classes."""
    splits: dict[tuple[str, ...], set[str]] = defaultdict(set)
    parents = Counter(names[-1] for names in folders)
    for names in folders:
        for depth, name in enumerate(names):
            # `bullet_train` and `test_tube` may be classes, but not in several places.
            is_loose = not literal and (depth < len(names) - 1 or parents[name] > 1)
            if depth and (split := (_split_in if is_loose else SPLIT_NAMES.get)(name.lower())):
                splits[names[:depth]].add(split)
    for parent, found in sorted(splits.items()):
        if "train" in found and len(found) > 1:
            raise UsageError(
                f"{root.joinpath(*parent)} holds splits ({', '.join(sorted(found))}), which must be the top "
                "folders of the data. Name that folder as the data, or move the splits to the top"
            )


def _has_a_class_named_train(hierarchy: Hierarchy) -> bool:
    return any(SPLIT_NAMES.get(name.lower()) == "train" for names in hierarchy.classes for name in names)


def _doubts_about_splits(root: Path, folders: _Folders) -> Iterator[str]:
    """A top folder that is named like a split, and holds classes that also lie outside of it."""
    named = {names[1:]: names[0] for names in sorted(folders) if len(names) > 1 and _split_in(names[0])}
    for top, *below in sorted(folders):
        if (other := named.get(tuple(below) or (top,), top)) != top:
            yield (
                f"{other!r} and {top!r} in {root} hold the same classes, so they seem to be splits. Name the "
                "top folders train, val and test, or give one part as the data and the other as --test-data"
            )


def _doubts_about_subfolders(root: Path, classes: _Folders) -> Iterator[str]:
    """Folders, in data of several levels, that are no classes."""
    inner = sorted(names for names in classes if len(names) > 1)
    beside_images = Counter(names[-1] for names in inner if names[:-1] in classes)
    for names in inner:
        if any(_DERIVED.fullmatch(name.lower()) for name in names) or beside_images[names[-1]] > 1:
            yield f"{root.joinpath(*names)} seems to hold masks or the like. Move such folders away"
        for depth in (n for n, name in enumerate(names, 1) if _ONE_GROUP.fullmatch(name.lower())):
            pattern = "([^/]+)" + "/[^/]+" * (len(names) - depth + 1) + "$"
            yield (
                f"{root.joinpath(*names[:depth])} seems to hold one patient, video or fold, not a class. "
                f"Keep each on one side of the split with --group-by '{pattern}'"
            )
