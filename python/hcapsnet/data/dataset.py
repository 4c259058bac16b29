"""From a name or a path to splits that are ready for training or evaluation."""

from __future__ import annotations

import difflib
import hashlib
import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from hcapsnet.data.builtin import list_built_in
from hcapsnet.data.folders import list_folder
from hcapsnet.data.images import ImageShape, choose_shape
from hcapsnet.data.labels import sorted_hierarchy
from hcapsnet.data.listing import Listing
from hcapsnet.data.loading import files_of, load_parts
from hcapsnet.data.manifest import list_manifest
from hcapsnet.data.marine import list_marine_tree
from hcapsnet.data.options import BUILT_IN, DataOptions
from hcapsnet.data.pixel_range import choose_pixel_range
from hcapsnet.data.record import ImageRecord, is_among, no_digests
from hcapsnet.data.sampling import Parts, at_most, divide, given_parts
from hcapsnet.data.split import Split
from hcapsnet.errors import UsageError
from hcapsnet.formatting import counted, some_of
from hcapsnet.hierarchy import MISSING, Hierarchy
from hcapsnet.tables.paths import read_paths


@dataclass(frozen=True)
class Dataset:
    name: str  # for people and for naming a run: the built-in name, or the folder's or manifest's own
    source: str  # what loads it again from anywhere: the built-in name, or an absolute path
    hierarchy: Hierarchy
    image_shape: ImageShape
    train: Split
    val: Split | None
    test: Split
    note: str  # where the images came from and how they were split, to go beside any result
    skipped: tuple[str, ...]  # a line for each image or label that `skip_bad` left out
    earlier: np.ndarray = field(default_factory=no_digests, compare=False, repr=False)  # see `after`

    @property
    def record(self) -> ImageRecord:
        val = self.val.digests if self.val else no_digests()
        return ImageRecord(self.train.digests, val, self.test.digests, self.earlier)

    def fingerprint(self) -> str:
        """Of the hierarchy, the image size, and the training images' names and labels in their order."""
        files = [os.path.basename(name) for name in self.train.names]
        content = [self.hierarchy.to_dict(), self.image_shape, files, self.train.labels.tolist()]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def after(self, earlier: ImageRecord) -> Dataset:
        """For training on from another run's weights: val and test lose the images that it has seen."""
        seen = earlier.seen()
        val = self.val and self.val.where(~is_among(self.val.digests, seen))
        test = self.test.where(~is_among(self.test.digests, seen))
        if not test:
            raise UsageError(f"the earlier run was trained or validated on every test image of {self.source}")
        note = self.note
        if lost := len(self.test) - len(test) + len(self.val or ()) - len(val or ()):
            note += f" Left out of val and test: {counted(lost, 'image')} that the earlier run has seen."
        return replace(self, val=val or None, test=test, note=note.lstrip(), earlier=seen)


def load_dataset(
    data: str | os.PathLike[str],
    options: DataOptions | None = None,
    *,
    hierarchy: Hierarchy | None = None,
    measure_range: bool = True,
    check: Callable[[Hierarchy, ImageShape, Mapping[str, int]], None] | None = None,
) -> Dataset:
    """Load a built-in dataset by name, an image folder or a manifest, onto the CPU.

    Every image is decoded once here, so that a bad one is reported before training starts. Unless
    `options` give a pixel range, `measure_range` takes it from the training images. Before that slow work,
    `check` may refuse the hierarchy, the image shape and the number of images in each split.
    A given `hierarchy` stands in for the one that the files spell out.
    """
    options = options or DataOptions()
    hierarchy, file_notes = (hierarchy, ()) if hierarchy else _given_hierarchy(options)
    source, listing = list_data(data, options, hierarchy)
    listing = listing.noting(*file_notes)
    parts, split_notes, _ = divide(listing, options)
    shape = _image_shape(listing, parts, options.image_size)
    if check:
        check(listing.hierarchy, shape, {name: len(samples) for name, samples in parts.items()})
    range_notes: list[str] = []
    if measure_range and options.pixel_range is None:
        pixel_range, range_notes = choose_pixel_range(files_of(parts["train"]))
        options = replace(options, pixel_range=pixel_range)
    return assemble(source, listing.noting(*split_notes, *range_notes), parts, shape, options)


def assemble(source: str, listing: Listing, parts: Parts, shape: ImageShape, options: DataOptions) -> Dataset:
    splits, skipped = load_parts(source, listing, parts, shape, options)
    notes = [*listing.notes, *_class_warnings(listing.hierarchy, splits["train"]), *_copy_warnings(splits)]
    return Dataset(
        name=Path(source).stem if os.path.isfile(source) else Path(source).name,
        source=source,
        hierarchy=listing.hierarchy,
        image_shape=shape,
        train=splits["train"],
        val=splits.get("val"),
        test=splits["test"],
        note=" ".join(notes),
        skipped=skipped,
    )


def load_test_split(
    data: str | os.PathLike[str],
    options: DataOptions,
    hierarchy: Hierarchy,
    image_shape: Sequence[int],
    *,
    trained_on: bool,
) -> tuple[Split, tuple[str, ...]]:
    """Test images by their names alone, and a line for each that `skip_bad` left out.

    Labels are matched by name to the model's `hierarchy`. With `trained_on`, the data is split as
    `load_dataset` splits it. Other data gives its test split, else its val split, else all of its images.
    To keep out what a run was trained on, use its `Classifier.test_split`.
    """
    source, listing = list_data(data, options, hierarchy)
    if trained_on:
        samples = divide(listing, options).parts["test"]
    else:
        given = given_parts(listing)
        samples = given.get("test") or given.get("val") or given.get("train", [])
        samples = at_most(samples, options.test_limit, f"{options.split_seed}/limit")
    channels, height, width = image_shape
    splits, skipped = load_parts(source, listing, {"test": samples}, (channels, height, width), options)
    return splits["test"], skipped


def list_data(
    data: str | os.PathLike[str], options: DataOptions, hierarchy: Hierarchy | None
) -> tuple[str, Listing]:
    """The data's `Dataset.source`, and its images under the given hierarchy or else their own."""
    if data == "marine-tree":
        return "marine-tree", list_marine_tree(options, hierarchy)
    if isinstance(data, str) and data in BUILT_IN:
        return data, list_built_in(data, options.data_dir, hierarchy)
    path = Path(os.path.abspath(os.path.expanduser(data)))
    if path.is_dir():
        return str(path), list_folder(path, hierarchy, options)
    if path.is_file():
        return str(path), list_manifest(path, hierarchy, options)
    close = difflib.get_close_matches(str(data).lower(), BUILT_IN, n=1)
    raise UsageError(
        f"{data} is not a folder, a manifest or a built-in dataset "
        + (f"(did you mean {close[0]}?)" if close else f"({', '.join(BUILT_IN)})")
    )


def _given_hierarchy(options: DataOptions) -> tuple[Hierarchy | None, tuple[str, ...]]:
    if options.hierarchy is None:
        return None, ()
    table = read_paths(Path(options.hierarchy), options.for_hierarchy())
    rows = [row.cells for row in table.rows]
    given = Hierarchy.from_rows(table.header, rows, repeated_names=options.repeated_names or "distinct")
    return sorted_hierarchy(given.level_names, given.name_rows(), options.repeated_names), table.notes


def _image_shape(listing: Listing, parts: Parts, side: int | None) -> ImageShape:
    if listing.pixels is None:
        return choose_shape((path for samples in parts.values() for path in files_of(samples)), side)
    channels, height, width = listing.pixels.shape[1:]
    return channels, side or height, side or width


def _class_warnings(hierarchy: Hierarchy, train: Split) -> list[str]:
    """Signs of a misspelt label. They are not errors, since `a` and `A` may well be two classes."""
    trained = {
        node
        for row in train.labels.unique(dim=0).tolist()
        for level, index in enumerate(row)
        if index != MISSING
        for node in hierarchy.ancestors(level, index)
    }
    untrained = []
    spellings = defaultdict(list)
    for level, names in enumerate(hierarchy.classes):
        for index, name in enumerate(names):
            spellings[level, re.sub(r"[ ._-]", "", unicodedata.normalize("NFKC", name).lower())].append(name)
            if (level, index) not in trained:
                untrained.append(name)
    alike = [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]
    found = {"Classes with no training image": untrained, "Separate classes with almost one name": alike}
    return [f"{what}: {some_of(names)}." for what, names in found.items() if names]


def _copy_warnings(splits: dict[str, Split]) -> list[str]:
    notes = []
    for name, others in (("val", ["train"]), ("test", ["train", "val"])):
        if split := splits.get(name):
            seen = np.concatenate([splits[other].digests for other in others if other in splits])
            if copies := split.names_where(is_among(split.digests, seen)):
                notes.append(
                    f"Copies of one picture lie on both sides of the split, which flatters the {name} "
                    f"figures: {counted(len(copies), f'{name} image')} ({some_of(copies)})."
                )
    return notes
