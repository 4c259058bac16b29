"""Find a run's images again by their content, so that none it was trained on is scored as a test image."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from hcapsnet.data import BUILT_IN, DataOptions, Dataset, Split, load_dataset, load_test_split
from hcapsnet.data.dataset import assemble, list_data
from hcapsnet.data.listing import Listing, Sample
from hcapsnet.data.loading import load_parts, load_samples, progress_bar
from hcapsnet.data.record import ImageRecord, is_among, no_digests, pair_off
from hcapsnet.data.sampling import at_most, divide
from hcapsnet.errors import UsageError, notice
from hcapsnet.formatting import counted, some_of
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.runs.config import RunConfig

Data = str | os.PathLike[str]
TestImages = tuple[Split, tuple[str, ...]]  # with a line for each kind of image that was left out

_ALLOW_SEEN = "`evaluate --allow-seen` scores the images without this check"
_MOMENTS_SAMPLE = 4096  # about as many images of a streamed split as its stored moments were taken from
_MOMENTS_TOLERANCE = 1e-7  # they are stored in float32


def find_test_images(
    config: RunConfig, data: Data | None, changes: Mapping[str, Any], *, moved: bool, allow_seen: bool
) -> TestImages:
    """As `Classifier.test_split`. `changes` are fields of `DataOptions`."""
    own = config.data
    if data is None and own.is_gone():
        raise UsageError(f"the run's data is no longer at {own.source}; name its new place, with --moved")
    data = own.source if data is None else data
    is_own = moved or own.source in (data, os.path.abspath(os.path.expanduser(data)))
    as_own = replace(own.options, **changes)
    options = as_own if is_own else replace(DataOptions(pixel_range=own.pixel_range), **changes)
    if allow_seen:
        return load_test_split(data, options, config.hierarchy, config.image_shape, trained_on=is_own)
    try:
        record = recall(config, (data, as_own))
    except UsageError:
        may_be_own = is_own or Path(os.path.realpath(data)).stem == Path(own.source).stem
        # A built-in dataset's original files have a test split that nobody redraws.
        if may_be_own and (
            data not in BUILT_IN or list_data(data, options, config.hierarchy)[1].pixels is None
        ):
            raise
        notice(
            f"Nothing shows whether the run was trained on images of {data}: it was stored by version 0.1, "
            "and its own data has changed or gone. Any such image flatters the figures."
        )
        return load_test_split(data, options, config.hierarchy, config.image_shape, trained_on=is_own)
    if is_own:
        split, skipped = _own_test_images(config, record, data, options)
    else:
        split, skipped = load_test_split(
            data, options, config.hierarchy, config.image_shape, trained_on=False
        )
    known_copies = _tested_in_training(config, record) if is_own else no_digests()
    split, left_out = _without_seen(split, record.seen(), known_copies, data)
    return split, skipped + left_out


def recall(config: RunConfig, elsewhere: tuple[Data, DataOptions] | None = None) -> ImageRecord:
    """The run's record. One of version 0.1 has none, so it is made from its data, if that is unchanged."""
    own = config.data
    if isinstance(own.images, ImageRecord):
        return own.images
    for data, options in dict.fromkeys(filter(None, [(own.source, own.options), elsewhere])):
        with suppress(UsageError):
            options = replace(options, skip_bad=True, test_limit=own.options.test_limit)
            source, listing = list_data(data, options, config.hierarchy)
            dataset = assemble(source, listing, divide(listing, options).parts, config.image_shape, options)
            if _has_the_training_images(config, dataset):
                return dataset.record
    raise UsageError(
        "cannot tell which images this run was trained on: it was stored by version 0.1, which knew them by "
        f"name alone, and its data at {own.source} has changed or gone. Put the files back as they were, "
        f"name their new place with --moved, or train again; {_ALLOW_SEEN}"
    )


def reload_dataset(config: RunConfig, data: Data) -> tuple[RunConfig, Dataset]:
    """For resuming: the same training images, and no image that has been seen among the others."""
    own = config.data
    try:
        dataset = _load_unchanged(config, data, None)
    except UsageError:
        # Version 0.1 made other classes of some tables, and a hierarchy file may have gone.
        dataset = _load_unchanged(config, data, config.hierarchy)
        notice("The data's files do not spell out the run's hierarchy, so it goes on with the stored one.")
    if own.images is not None:
        record = recall(config, (data, own.options))
        test, left_out = _without_seen(dataset.test, record.seen(), _tested_in_training(config, record), data)
        val, earlier = dataset.val, record.earlier
        if val:
            val = val.where(~_is_seen(val, np.concatenate([record.train, earlier]), record.val)) or None
        former_val = record.val[~is_among(record.val, val.digests)] if val else record.val
        earlier = np.concatenate([earlier, former_val])
        dataset = replace(dataset, val=val, test=test, skipped=dataset.skipped + left_out, earlier=earlier)
    found = replace(own, source=dataset.source, images=dataset.record)
    return replace(config, data=found), dataset


def _load_unchanged(config: RunConfig, data: Data, hierarchy: Hierarchy | None) -> Dataset:
    dataset = load_dataset(data, config.data.options, hierarchy=hierarchy, measure_range=False)
    if not _has_the_training_images(config, dataset):
        raise UsageError(
            f"cannot resume: the training images, labels or image size of {dataset.source} "
            "are not those that the run was started with"
        )
    return dataset


def _own_test_images(config: RunConfig, record: ImageRecord, data: Data, options: DataOptions) -> TestImages:
    """The run's test images, wherever their files are by now, and others of the split that are safely new."""
    source, listing = list_data(data, options, config.hierarchy)
    parts, _, is_drawn = divide(listing, options)

    def load(samples: list[Sample]) -> TestImages:
        splits, skipped = load_parts(source, listing, {"test": samples}, config.image_shape, options)
        return splits["test"], skipped

    split, skipped = load(parts["test"])
    limit = options.test_limit or np.inf
    found, expected = int(pair_off(split.digests, record.test).sum()), min(len(record.test), limit)
    if found < len(split) or (is_drawn and found < expected):
        whole = divide(listing, replace(options, test_limit=None)).parts["test"]
        samples, digests = _digests([*parts["test"], *whole, *listing.samples], listing, config, options)
        chosen = pair_off(digests, record.test) & (is_drawn or _is_in(samples, whole))
        found = int(chosen.sum())
        wants_more = limit > (config.data.options.test_limit or np.inf) if is_drawn else found < limit
        others = _is_in(samples, parts["test"]) & ~chosen & wants_more
        if not is_among(np.concatenate([record.train, record.val]), digests).all():
            doubtful = others & ~is_among(digests, record.seen())
            others &= ~doubtful
            if names := [sample.name for sample in compress(samples, doubtful)]:
                skipped += (
                    f"{counted(len(names), 'image')} that may be training images in another form, since "
                    f"some of those have changed or gone: {some_of(names)}",
                )
        if not (kept := list(compress(samples, chosen | others))):
            count = counted(len(record.test), "test image")
            raise UsageError(f"none of the run's {count} is in {source}; {_ALLOW_SEEN}")
        split, _ = load(at_most(kept, options.test_limit, f"{options.split_seed}/limit"))
    if found < expected:
        count = counted(len(record.test), "test image")
        skipped += (f"{len(record.test) - found:,} of the run's {count}: changed or gone",)
    return split, skipped


def _has_the_training_images(config: RunConfig, dataset: Dataset) -> bool:
    """Names and labels alone would miss files that have swapped their names."""
    known, train = config.data.images, dataset.train
    if dataset.fingerprint() != config.data.fingerprint:
        return False
    if isinstance(known, ImageRecord):
        return bool((train.digests == known.train).any(axis=1).all())
    if known is None:  # no checkpoint, so nothing has been trained on
        return True
    strides = dict.fromkeys([1, max(1, len(train) // _MOMENTS_SAMPLE)])
    return any(
        np.allclose(train.moments(stride), known, rtol=0, atol=_MOMENTS_TOLERANCE) for stride in strides
    )


def _tested_in_training(config: RunConfig, record: ImageRecord) -> np.ndarray:
    """A run of version 0.1 does not know its test files, so a copy may have got among them later."""
    is_known = isinstance(config.data.images, ImageRecord) or config.data.source in BUILT_IN
    return record.test if is_known else no_digests()


def _is_seen(split: Split, seen: np.ndarray, from_the_start: np.ndarray) -> np.ndarray:
    """But for copies that lay on both sides of the split from the start, as the run's figures count them."""
    return is_among(split.digests, seen) & ~pair_off(split.digests, from_the_start)


def _without_seen(
    split: Split, seen: np.ndarray, from_the_start: np.ndarray, data: Data
) -> tuple[Split, tuple[str, ...]]:
    is_seen = _is_seen(split, seen, from_the_start)
    if is_seen.all():
        raise UsageError(f"the run was trained or validated on every image to score in {data}; {_ALLOW_SEEN}")
    names = split.names_where(is_seen)
    line = f"{counted(len(names), 'image')} that the run was trained or validated on: {some_of(names)}"
    return split.where(~is_seen), (line,) if names else ()


def _digests(
    samples: list[Sample], listing: Listing, config: RunConfig, options: DataOptions
) -> tuple[list[Sample], np.ndarray]:
    """Each readable sample once, and its digests."""
    samples = list(dict.fromkeys(samples))
    with progress_bar(len(samples)) as progress:
        loaded = load_samples(listing, samples, config.image_shape, options, False, progress)
    return loaded.samples, loaded.digests


def _is_in(samples: list[Sample], part: list[Sample]) -> np.ndarray:
    members = set(part)
    return np.array([sample in members for sample in samples], bool)
