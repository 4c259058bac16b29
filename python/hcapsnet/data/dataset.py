"""From a name or a path to splits that are ready for training or evaluation."""

from __future__ import annotations

import difflib
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from hcapsnet.data.builtin import list_built_in
from hcapsnet.data.folders import list_folder
from hcapsnet.data.images import ImageShape, choose_shape, decode_images, fit_image
from hcapsnet.data.labels import sorted_hierarchy
from hcapsnet.data.listing import Listing, Sample, some_of
from hcapsnet.data.manifest import list_manifest
from hcapsnet.data.marine import list_marine_tree
from hcapsnet.data.options import BUILT_IN, DataOptions
from hcapsnet.data.sampling import at_most, hold_out
from hcapsnet.data.split import Split
from hcapsnet.errors import UsageError
from hcapsnet.hierarchy import MISSING, Hierarchy

_FILES_AT_ONCE = 512

Parts = dict[str, list[Sample]]  # by split; no list is empty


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


def load_dataset(data: str | os.PathLike[str], options: DataOptions | None = None) -> Dataset:
    """Load a built-in dataset by name, an image folder or a CSV manifest, onto the CPU.

    Every image is decoded once here, so that a bad one is reported before training starts.
    """
    options = options or DataOptions()
    hierarchy = None
    if options.hierarchy is not None:
        given = Hierarchy.from_csv(
            options.hierarchy, repeated_names=options.repeated_names, levels=options.levels
        )
        hierarchy = sorted_hierarchy(given.level_names, given.name_rows(), options.repeated_names)
    source, listing = _list(data, options, hierarchy)
    parts = _divide(source, listing, options)
    shape = _image_shape(listing, parts, options.image_size)
    splits = _load(listing, parts, shape, options)
    listing.notes += _class_warnings(listing.hierarchy, splits["train"])
    return Dataset(
        name=Path(source).stem if os.path.isfile(source) else Path(source).name,
        source=source,
        hierarchy=listing.hierarchy,
        image_shape=shape,
        train=splits["train"],
        val=splits.get("val"),
        test=splits["test"],
        note=" ".join(listing.notes),
        skipped=tuple(listing.problems),
    )


def load_test_split(
    data: str | os.PathLike[str],
    options: DataOptions,
    hierarchy: Hierarchy,
    image_shape: Sequence[int],
    *,
    trained_on: bool,
) -> tuple[Split, tuple[str, ...]]:
    """The images to evaluate a trained model on, and a line for each that `skip_bad` left out.

    Labels are matched by name to the model's `hierarchy`. With `trained_on`, pass the run's own options:
    the result is the test split that `load_dataset` gave. Other data gives its test split, else its val
    split, else all of its images.
    """
    source, listing = _list(data, options, hierarchy)
    if trained_on:
        samples = _divide(source, listing, options)["test"]
    else:
        given = _given_parts(listing)
        samples = given.get("test") or given.get("val") or given.get("train", [])
        samples = at_most(samples, options.test_limit, f"{options.split_seed}/limit")
    channels, height, width = image_shape
    splits = _load(listing, {"test": samples}, (channels, height, width), options)
    return splits["test"], tuple(listing.problems)


def _list(
    data: str | os.PathLike[str], options: DataOptions, hierarchy: Hierarchy | None
) -> tuple[str, Listing]:
    if data == "marine-tree":
        return "marine-tree", list_marine_tree(options.data_dir, options.marine_depth, hierarchy)
    if isinstance(data, str) and data in BUILT_IN:
        return data, list_built_in(data, options.data_dir, hierarchy)
    path = Path(os.path.abspath(os.path.expanduser(data)))
    if path.is_dir():
        return str(path), list_folder(path, hierarchy, options)
    if path.is_file():
        return str(path), list_manifest(path, hierarchy, options)
    close = difflib.get_close_matches(str(data).lower(), BUILT_IN, n=1)
    raise UsageError(
        f"{data} is not a folder, a CSV manifest or a built-in dataset "
        + (f"(did you mean {close[0]}?)" if close else f"({', '.join(BUILT_IN)})")
    )


def _given_parts(listing: Listing) -> Parts:
    samples = listing.samples
    if listing.pixels is None:
        # One order for every layout of the same files.
        samples = sorted(
            samples, key=lambda sample: (sample.label, os.path.basename(sample.name), sample.name)
        )
    parts: Parts = {}
    for sample in samples:
        parts.setdefault(sample.split or "train", []).append(sample)
    return parts


def _divide(source: str, listing: Listing, options: DataOptions) -> Parts:
    parts = _given_parts(listing)
    seed = options.split_seed
    if "train" not in parts:
        _refuse_problems(listing, options)
        raise UsageError(f"{source} has no training images with a usable label")
    if "test" not in parts and "val" in parts:
        parts["test"] = parts.pop("val")
        listing.notes.append("The val split serves as the test split.")
    if "test" not in parts:
        parts["train"], parts["test"] = hold_out(parts["train"], options.test_fraction, f"{seed}/test")
        listing.notes.append(
            f"The test split is {options.test_fraction:.0%} of each class (split seed {seed})."
        )
    val_fraction = listing.val_fraction if options.val_fraction is None else options.val_fraction
    if "val" not in parts and val_fraction:
        parts["train"], parts["val"] = hold_out(parts["train"], val_fraction, f"{seed}/val")
        listing.notes.append(
            f"The val split is {val_fraction:.0%} of each training class (split seed {seed})."
        )

    for split, samples in parts.items():
        if not samples:
            _refuse_problems(listing, options)
            raise UsageError(f"{source} is too small for a {split} split: no class has two training images")
        limit = options.train_limit if split == "train" else options.test_limit
        parts[split] = at_most(samples, limit, f"{seed}/limit")
        if len(parts[split]) < len(samples):
            listing.notes.append(f"Limited to {limit:,} of {len(samples):,} {split} images.")
    return parts


def _image_shape(listing: Listing, parts: Parts, side: int | None) -> ImageShape:
    if listing.pixels is None:
        return choose_shape((path for samples in parts.values() for path in _files(samples)), side)
    channels, height, width = listing.pixels.shape[1:]
    return channels, side or height, side or width


def _load(listing: Listing, parts: Parts, shape: ImageShape, options: DataOptions) -> dict[str, Split]:
    import torch

    total = sum(map(len, parts.values()))
    keep = total * math.prod(shape) <= options.memory_gb * 2**30
    splits = {}
    with tqdm(
        total=total, desc="Reading images", unit="image", leave=False, disable=None, delay=1
    ) as progress:
        for split, samples in parts.items():
            if listing.pixels is None:
                samples, pixels = _decode(samples, shape, keep, listing.problems, progress)
            else:
                pixels = _refit(listing.pixels[np.array([sample.source for sample in samples], int)], shape)
            labels = torch.tensor([sample.label for sample in samples], dtype=torch.int64)
            source = _files(samples) if pixels is None else torch.from_numpy(pixels)
            splits[split] = Split([sample.name for sample in samples], labels, shape, source)
    _refuse_problems(listing, options)
    for split, loaded in splits.items():
        if not len(loaded):
            raise UsageError(f"no usable {split} image is left{_as_lines(listing.problems)}")
    return splits


def _decode(
    samples: list[Sample], shape: ImageShape, keep: bool, problems: list[str], progress: tqdm
) -> tuple[list[Sample], np.ndarray | None]:
    """The readable samples, and their pixels if those are to be kept. The others join `problems`."""
    pixels = np.empty((len(samples) if keep else 0, *shape), dtype=np.uint8)
    readable: list[Sample] = []
    for start in range(0, len(samples), _FILES_AT_ONCE):
        chunk = samples[start : start + _FILES_AT_ONCE]
        decoded, failures = decode_images(_files(chunk), shape)
        problems += [f"{chunk[position].name}: {why}" for position, why in failures.items()]
        good = [position for position in range(len(chunk)) if position not in failures]
        if keep:
            pixels[len(readable) : len(readable) + len(good)] = decoded[good]
        readable += [chunk[position] for position in good]
        progress.update(len(chunk))
    return readable, pixels[: len(readable)] if keep else None


def _refit(pixels: np.ndarray, shape: ImageShape) -> np.ndarray:
    if pixels.shape[1:] == shape or not len(pixels):
        return np.ascontiguousarray(pixels)
    pictures = pixels[:, 0] if pixels.shape[1] == 1 else pixels.transpose(0, 2, 3, 1)
    return np.ascontiguousarray([fit_image(Image.fromarray(picture), shape) for picture in pictures])


def _files(samples: list[Sample]) -> list[Path]:
    return [sample.source for sample in samples if isinstance(sample.source, Path)]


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


def _refuse_problems(listing: Listing, options: DataOptions) -> None:
    if listing.problems and not options.skip_bad:
        raise UsageError(
            "some images cannot be used. Mend them, or pass --skip-bad to leave them out"
            + _as_lines(listing.problems)
        )


def _as_lines(problems: list[str]) -> str:
    return "\n  ".join([":", *problems]) if problems else ""
