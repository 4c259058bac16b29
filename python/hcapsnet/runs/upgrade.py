"""Bring what an older release stored up to today's form. No other module knows about older releases.

A stored run keeps the rules that it was trained under. So where a default has changed, the tables below
give the old value to a run that does not name one.
"""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from hcapsnet import recipe
from hcapsnet.data import BUILT_IN, DataOptions
from hcapsnet.data.dataset import assemble, list_data
from hcapsnet.data.record import ImageRecord, PixelMoments, is_among
from hcapsnet.data.sampling import divide
from hcapsnet.errors import UsageError
from hcapsnet.models.hcapsnet import HCapsNet
from hcapsnet.runs.config import RunConfig

OLD_DATA_OPTIONS: dict[str, Any] = dict.fromkeys(
    ["ignore_split_flags", "stretch", "allow_copies", "trust_labels", "literal"], True
)
_OLD_H_CAPSNET_FIELDS = {"backbone_features": "stages"}
_MOMENTS_SAMPLE = 4096  # about as many images of a streamed split as its stored moments were taken from
_MOMENTS_TOLERANCE = 1e-7  # they are stored in float32

# Pickled classifiers name the module that held their recipe's class.
sys.modules["hcapsnet.models.recipe"] = recipe


def config(stored: dict[str, Any]) -> dict[str, Any]:
    """The content of config.json, or a checkpoint's copy of it."""
    data = {**stored["data"], "options": OLD_DATA_OPTIONS | stored["data"]["options"]}
    fields = _OLD_H_CAPSNET_FIELDS if stored["model"] == "h-capsnet" else {}
    return {**stored, "data": data, "architecture": fields | stored["architecture"]}


def checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """The content of checkpoint.pt."""
    return {"kept": {}, **stored}


def known_images(stored: Mapping[str, Any]) -> ImageRecord | PixelMoments:
    """What a checkpoint knows of its images. The first release kept only the training pixels' moments."""
    if "images" not in stored:
        return PixelMoments(float(stored["model"]["pixel_mean"]), float(stored["model"]["pixel_std"]))
    # Copied, or the file would stay mapped.
    return ImageRecord(**{name: part.numpy().copy() for name, part in stored["images"].items()})


def image_record(run: RunConfig, *elsewhere: tuple[str | os.PathLike[str], DataOptions]) -> ImageRecord:
    """The digests of a run's images. If it stored none, they are taken from its data, if that is unchanged.

    Args:
        run: the run's configuration.
        elsewhere: other places where its data may be by now, with the options to read them.
    """
    own = run.data
    if isinstance(own.images, ImageRecord):
        return own.images
    for data, options in dict.fromkeys([(own.source, own.options), *elsewhere]):
        with suppress(UsageError):
            options = replace(options, skip_bad=True, test_limit=own.options.test_limit)
            source, listing = list_data(data, options, run.hierarchy)
            dataset = assemble(source, listing, divide(listing, options).parts, run.image_shape, options)
            moments = map(dataset.train.moments, {1, max(1, len(dataset.train) // _MOMENTS_SAMPLE)})
            if dataset.fingerprint() == own.fingerprint and any(
                np.allclose(found, own.images or found, rtol=0, atol=_MOMENTS_TOLERANCE) for found in moments
            ):
                # Its test files are not known either, so a copy may have got among them later.
                record = dataset.record
                is_clean = ~is_among(record.test, record.seen()) | (source in BUILT_IN)
                return replace(record, test=record.test[is_clean])
    raise UsageError(
        "cannot tell which images this run was trained on: an early release stored it, which knew them by "
        f"name alone, and its data at {own.source} has changed or gone. Put the files back as they were, "
        "name their new place with --moved, or train again; `evaluate --allow-seen` scores the images "
        "without this check"
    )


def metrics(stored: dict[str, Any]) -> dict[str, Any]:
    """The content of metrics.json, in which a figure that was not measured becomes None."""
    for decoding in stored["decodings"].values():
        decoding["levels"] = {name: {"images": None, **level} for name, level in decoding["levels"].items()}
    leaves: dict[str, Any] = {
        "images": 0,
        "accuracy": None,
        "mean_recall": None,
        "severity": None,
        "classes": [],
    }
    leaves |= stored.get("leaves", {})
    return {"thresholds": None, "kept_epoch": stored["epochs"], "skipped": [], **stored, "leaves": leaves}


def pickled_config(old: RunConfig) -> RunConfig:
    """The configuration of an unpickled classifier, whose missing fields would read as today's defaults."""
    options = DataOptions(**OLD_DATA_OPTIONS | vars(old.data.options))
    return replace(old, data=replace(old.data, options=options))


def pickled_model(model: HCapsNet) -> None:
    """Rebuild an unpickled H-CapsNet of release 0.1, whose parts were laid out differently, in place."""
    fields = vars(model.architecture)
    if "routing" not in fields:
        fields.update(_OLD_H_CAPSNET_FIELDS)  # in place, since its classifier's configuration shares it
        with torch.random.fork_rng([]):
            rebuilt = HCapsNet(model.hierarchy, model.image_shape, model.architecture, model.backend)
        rebuilt.to(model.level_weights).load_state_dict(model.state_dict())
        vars(model).update(vars(rebuilt.train(model.training)))
