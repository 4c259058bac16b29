"""Bring what an older release stored up to today's form. No other module knows about older releases.

A stored run keeps the rules that it was trained under. So where a default has changed, the tables below
give the old value to a run that does not name one.
"""

import sys
from dataclasses import replace
from typing import Any

import torch

from hcapsnet import recipe
from hcapsnet.data import DataOptions
from hcapsnet.models.hcapsnet import HCapsNet
from hcapsnet.runs.config import RunConfig

OLD_DATA_OPTIONS: dict[str, Any] = {"ignore_split_flags": True}
_OLD_H_CAPSNET_FIELDS = {"backbone_features": "stages"}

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
