"""Find a run's images again by their content, so that none it was trained on is scored as a test image."""

import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from hcapsnet.data import DataOptions, Dataset, Split, load_dataset, load_test_split
from hcapsnet.data.dataset import list_data
from hcapsnet.data.listing import Sample
from hcapsnet.data.loading import load_parts
from hcapsnet.data.record import ImageRecord, digest, is_among, no_digests, pair_off
from hcapsnet.data.sampling import divide
from hcapsnet.errors import UsageError, notice
from hcapsnet.formatting import counted, some_of
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.runs import upgrade
from hcapsnet.runs.config import RunConfig

Data = str | os.PathLike[str]
TestImages = tuple[Split, tuple[str, ...]]  # with a line for each kind of image that was left out

_ALLOW_SEEN = "`evaluate --allow-seen` scores the images without this check"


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
    alike = {name: getattr(own.options, name) for name in ("pixel_range", "stretch", "literal")}
    options = as_own if is_own else DataOptions(**{**alike, **changes})
    if allow_seen:
        return load_test_split(data, options, config.hierarchy, config.image_shape, trained_on=is_own)
    record = upgrade.image_record(config, (data, as_own))
    if is_own:
        split, skipped = _own_test_images(config, record, data, options)
    else:
        split, skipped = load_test_split(
            data, options, config.hierarchy, config.image_shape, trained_on=False
        )
    split, left_out = _without_seen(split, record.seen(), record.test if is_own else no_digests(), data)
    return split, left_out + skipped


def reload_dataset(config: RunConfig, data: Data) -> tuple[RunConfig, Dataset]:
    """For resuming: the same training images, and no image that has been seen among the others."""
    own = config.data
    try:
        dataset = _load_unchanged(config, data, None)
    except UsageError:  # A hierarchy file may have changed or gone.
        dataset = _load_unchanged(config, data, config.hierarchy)
        notice("The data's files do not spell out the run's hierarchy, so it goes on with the stored one.")
    if own.images is not None:  # Without a checkpoint, nothing has been trained on.
        record = upgrade.image_record(config, (data, own.options))
        # Names and labels alone would miss files that have swapped their names.
        if not (dataset.train.digests == record.train).any(axis=1).all():
            raise _has_changed(dataset)
        test, left_out = _without_seen(dataset.test, record.seen(), record.test, data)
        val, earlier = dataset.val, record.earlier
        if val:
            val = val.where(~_is_seen(val, np.concatenate([record.train, earlier]), record.val)) or None
        former_val = record.val[~is_among(record.val, val.digests)] if val else record.val
        earlier = np.concatenate([earlier, former_val])
        dataset = replace(dataset, val=val, test=test, skipped=left_out + dataset.skipped, earlier=earlier)
    found = replace(own, source=dataset.source, images=dataset.record)
    return replace(config, data=found), dataset


def _load_unchanged(config: RunConfig, data: Data, hierarchy: Hierarchy | None) -> Dataset:
    dataset = load_dataset(data, config.data.options, hierarchy=hierarchy, measure_range=False)
    if dataset.fingerprint() != config.data.fingerprint:
        raise _has_changed(dataset)
    return dataset


def _has_changed(dataset: Dataset) -> UsageError:
    return UsageError(
        f"cannot resume: the training images, labels or image size of {dataset.source} "
        "are not those that the run was started with"
    )


def _own_test_images(config: RunConfig, record: ImageRecord, data: Data, options: DataOptions) -> TestImages:
    """The run's test images, wherever their files are by now, and others of the split that are safely new."""
    source, listing = list_data(data, options, config.hierarchy)
    parts, listing, is_drawn = divide(listing, options)

    def load(samples: list[Sample], options: DataOptions) -> TestImages:
        splits, skipped = load_parts(source, listing, {"test": samples}, config.image_shape, options)
        return splits["test"], skipped

    split, skipped = load(parts["test"], options)
    limit, all_tests = options.test_limit or np.inf, counted(len(record.test), "test image")
    chosen, expected = pair_off(split.digests, record.test), min(len(record.test), limit)
    if not (chosen | is_among(split.digests, record.seen())).all() or (is_drawn and chosen.sum() < expected):
        # The files have changed, so look through them all: today's test split first, the rest shuffled.
        rest = sorted(listing.samples, key=lambda s: (s.split != "test", digest(os.fsencode(s.name))))
        every, _ = load([*dict.fromkeys(parts["test"] + rest)], replace(options, skip_bad=True, memory_gb=0))
        chosen, is_seen = pair_off(every.digests, record.test), is_among(every.digests, record.seen())
        wants_more = limit > ((config.data.options.test_limit or np.inf) if is_drawn else chosen.sum())
        seen_groups = set(compress(every.groups, is_seen)) - {None}
        others = (np.arange(len(every)) < len(split)) & ~chosen & wants_more
        others &= [group not in seen_groups for group in every.groups]
        if not is_among(np.concatenate([record.train, record.val]), every.digests).all():
            if names := every.names_where(others & ~is_seen):
                skipped += (
                    f"{counted(len(names), 'image')} that may be training images in another form, since "
                    f"some of those have changed or gone: {some_of(names)}",
                )
            others &= is_seen
        kept = chosen | others
        if not (split := every.where(kept & (kept.cumsum() <= limit))):
            raise UsageError(f"none of the run's {all_tests} is in {source}; {_ALLOW_SEEN}")
    if chosen.sum() < expected:
        skipped += (f"{len(record.test) - chosen.sum():,} of the run's {all_tests}: changed or gone",)
    return split, skipped


def _is_seen(split: Split, seen: np.ndarray, from_the_start: np.ndarray) -> np.ndarray:
    """But for the copies that a run with `allow_copies` has scored from the start."""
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
