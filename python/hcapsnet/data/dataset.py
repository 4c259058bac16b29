"""From a name or a path to splits that are ready for training or evaluation."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import numpy as np

from hcapsnet.data.builtin import list_built_in
from hcapsnet.data.checks import doubts_about_classes, trained_classes
from hcapsnet.data.folders import list_folder
from hcapsnet.data.images import ImageShape, choose_shape
from hcapsnet.data.labels import sorted_hierarchy
from hcapsnet.data.listing import Listing
from hcapsnet.data.loading import files_of, load_parts
from hcapsnet.data.manifest import list_manifest
from hcapsnet.data.marine import list_marine_tree
from hcapsnet.data.options import BUILT_IN, DataOptions
from hcapsnet.data.pixel_range import measure_pixel_range
from hcapsnet.data.record import ImageRecord, is_among, no_digests
from hcapsnet.data.sampling import Parts, at_most, divide, given_parts
from hcapsnet.data.split import Split
from hcapsnet.errors import UsageError, did_you_mean
from hcapsnet.formatting import counted, some_of
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.tables.paths import read_paths


@dataclass(frozen=True)
class Dataset:
    """Labelled images, divided into splits. `load_dataset` makes one.

    Attributes:
        name: the built-in name, or the folder's or the manifest's own.
        source: what loads it again from anywhere: the built-in name, or an absolute path.
        hierarchy: its classes.
        image_shape: channels, height and width.
        train: the training images. `val`, which may be None, and `test` hold the others.
        note: where the images came from and how they were split, to go beside any result.
        skipped: a line for each kind of image that was left out, with their number.
        earlier: int64 [N, 2], the digests of the images that an earlier run has seen; see `after`.
    """

    name: str
    source: str
    hierarchy: Hierarchy
    image_shape: ImageShape
    train: Split
    val: Split | None
    test: Split
    note: str
    skipped: tuple[str, ...]
    earlier: np.ndarray = field(default_factory=no_digests, compare=False, repr=False)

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
        """For training on from another run's weights: val and test lose what it has seen, by whole groups."""
        seen, splits = earlier.seen(), filter(None, (self.train, self.val, self.test))
        groups = {g for s in splits for g in compress(s.groups, is_among(s.digests, seen)) if g}

        def unseen(split: Split) -> Split:
            return split.where(~is_among(split.digests, seen) & [g not in groups for g in split.groups])

        val, test = self.val and unseen(self.val), unseen(self.test)
        if not test:
            raise UsageError(f"the earlier run was trained or validated on every test image of {self.source}")
        skipped = self.skipped
        if lost := len(self.test) - len(test) + len(self.val or ()) - len(val or ()):
            skipped += (f"{counted(lost, 'image')} of val and test that the earlier run has seen",)
        return replace(self, val=val or None, test=test, skipped=skipped, earlier=seen)


def load_dataset(
    data: str | os.PathLike[str],
    options: DataOptions | None = None,
    *,
    hierarchy: Hierarchy | None = None,
    measure_range: bool = True,
    check: Callable[[Hierarchy, ImageShape, int], None] | None = None,
) -> Dataset:
    """Load a built-in dataset by name, an image folder or a manifest, onto the CPU.

    Every image is decoded once here, so that a bad one is reported before training starts.

    Args:
        data: a built-in name, or the path of a folder or a manifest.
        options: how to read and split it.
        hierarchy: stands in for the one that the files spell out.
        measure_range: whether to take the pixel range from the training images if `options` give none.
        check: is called before the images are decoded, and may refuse the hierarchy, the image shape or
            the number of training images.

    Returns:
        The dataset, whose splits give uint8 images [n, C, H, W] and int64 labels [n, levels].

    Raises:
        UsageError: the data cannot be used as it is. The message names the cause.

    Example:
        >>> dataset = load_dataset("fashion-mnist", DataOptions(train_limit=100))  # doctest: +SKIP
        >>> dataset.train.images([0, 1]).shape  # doctest: +SKIP
        torch.Size([2, 1, 28, 28])
    """
    options = options or DataOptions()
    given, file_notes = (hierarchy, ()) if hierarchy else _given_hierarchy(options)
    source, listing = list_data(data, options, given)
    doubts = list(listing.doubts)
    if hierarchy is None and (given or source not in BUILT_IN):
        found = doubts_about_classes(listing.hierarchy, are_labels=given is None)
        doubts += (f"{options.hierarchy or source}: {doubt}" for doubt in found)
    if doubts and not options.trust_labels:
        raise UsageError(f"{doubts[0]}. If the data is right as it is, pass --trust-labels")
    parts, listing, _ = divide(listing.noting(*file_notes), options)
    shape = _image_shape(listing, parts, options.image_size)
    if check:
        check(listing.hierarchy, shape, len(parts["train"]))
    if measure_range and options.pixel_range is None:
        options = replace(options, pixel_range=measure_pixel_range(files_of(parts["train"]), options))
    return assemble(source, listing, parts, shape, options)


def assemble(source: str, listing: Listing, parts: Parts, shape: ImageShape, options: DataOptions) -> Dataset:
    """Decode the parts. Val and test lose the images that the weights or the kept epoch depend on."""
    splits, skipped = load_parts(source, listing, parts, shape, options)
    notes = [*listing.notes, *_notes_on_classes(listing.hierarchy, parts)]
    if options.pixel_range:
        notes.append(
            "In images of over 8 bits, {:g} is black and {:g} is white.".format(*options.pixel_range)
        )
    seen = splits["train"].digests
    for name, before in (pair for pair in (("val", "train"), ("test", "train or val")) if pair[0] in splits):
        is_copy = is_among(splits[name].digests, seen)
        if copies := splits[name].names_where(is_copy):
            line = f"{counted(len(copies), f'{name} image')} with a copy in {before}: {some_of(copies)}"
            if options.allow_copies:
                notes.append(f"The figures include {line}.")
            elif is_copy.all():
                raise UsageError(f"{source} has nothing to score but {line}. --allow-copies scores them")
            else:
                splits[name], skipped = splits[name].where(~is_copy), (line, *skipped)
        seen = np.concatenate([seen, splits[name].digests])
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
    image_shape: ImageShape,
    *,
    trained_on: bool,
) -> tuple[Split, tuple[str, ...]]:
    """Test images by their names alone, and a line for each kind that was left out.

    Labels are matched by name to the model's `hierarchy`. With `trained_on`, the data is split as
    `load_dataset` splits it. Other data gives its test split, else its val split, else all of its images.
    To keep out what a run was trained on, use its `Classifier.test_split`.
    """
    source, listing = list_data(data, options, hierarchy)
    if trained_on:
        parts, listing, _ = divide(listing, options)
        samples = parts["test"]
    else:
        given = given_parts(listing)
        samples = given.get("test") or given.get("val") or given.get("train", [])
        samples = at_most(samples, options.test_limit, f"{options.split_seed}/limit")
    splits, skipped = load_parts(source, listing, {"test": samples}, image_shape, options)
    return splits["test"], skipped


def list_data(
    data: str | os.PathLike[str], options: DataOptions, hierarchy: Hierarchy | None
) -> tuple[str, Listing]:
    """The data's `Dataset.source`, and its images under the given hierarchy or else their own."""
    source, listing = _list_one(data, options, hierarchy)
    given = {sample.split for sample in listing.samples}
    for split, other in (("val", options.val_data), ("test", options.test_data)):
        if other is None:
            continue
        if split in given:
            raise UsageError(f"{source} has a {split} split of its own, so it takes no --{split}-data")
        _, more = _list_one(other, options, listing.hierarchy)
        samples = [*listing.samples, *(sample._replace(split=split) for sample in more.samples)]
        listing = replace(listing, samples=samples, problems=listing.problems + more.problems)
        listing = listing.noting(f"The {split} split is {other}.", *more.notes).leaving_out(*more.left_out)
    return source, listing


def _list_one(
    data: str | os.PathLike[str], options: DataOptions, hierarchy: Hierarchy | None
) -> tuple[str, Listing]:
    if isinstance(data, str) and data in BUILT_IN:
        if options.group_by or options.val_data or options.test_data:
            raise UsageError(f"{data} is built in, and takes no --group-by, --val-data or --test-data")
        if data == "marine-tree":
            return data, list_marine_tree(options, hierarchy)
        return data, list_built_in(data, options, hierarchy)
    path = Path(os.path.abspath(os.path.expanduser(data)))
    if path.exists():
        return str(path), (list_folder if path.is_dir() else list_manifest)(path, hierarchy, options)
    hint = did_you_mean(str(data), BUILT_IN) or ", ".join(BUILT_IN)
    raise UsageError(f"{data} is not a folder, a manifest or a built-in dataset ({hint})")


def _given_hierarchy(options: DataOptions) -> tuple[Hierarchy | None, tuple[str, ...]]:
    if options.hierarchy is None:
        return None, ()
    table = read_paths(Path(options.hierarchy), options)
    rows = [row.cells for row in table.rows]
    given = sorted_hierarchy(table.level_names(), rows, options.repeated_names)
    # Once more, since a row that stops at a shared class has only now become whole paths.
    return sorted_hierarchy(given.level_names, given.name_rows(), options.repeated_names), table.notes


def _image_shape(listing: Listing, parts: Parts, side: int | None) -> ImageShape:
    if listing.pixels is None:
        return choose_shape((path for samples in parts.values() for path in files_of(samples)), side)
    channels, height, width = listing.pixels.shape[1:]
    return channels, side or height, side or width


def _notes_on_classes(hierarchy: Hierarchy, parts: Parts) -> list[str]:
    trained = trained_classes(hierarchy, (sample.label for sample in parts["train"]))
    classes = [(level, *pair) for level, names in enumerate(hierarchy.classes) for pair in enumerate(names)]
    written = {(level, name) for row in hierarchy.name_rows() for level, name in enumerate(row)}
    found = {
        "Classes with no training image": [name for level, n, name in classes if (level, n) not in trained],
        "Separate classes that share a name": [
            name for level, _, name in classes if (level, name) not in written
        ],
    }
    return [f"{what}: {some_of(names)}." for what, names in found.items() if names]
