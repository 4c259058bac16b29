"""Capsule lengths and gradients from layer to layer of a CapsNet, before any training."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from hcapsnet.data import Split, load_test_split
from hcapsnet.formatting import table
from hcapsnet.models.base import Target
from hcapsnet.models.capsnet import CapsNet
from hcapsnet.runs.folder import RunFolder


def describe_layers(runs: Mapping[str, RunFolder], data_dir: str | None) -> list[str]:
    """Paragraphs of Markdown about runs on one dataset, measured on one test image of each class."""
    first = next(iter(runs.values())).read_config()
    options = replace(
        first.data.options,
        data_dir=data_dir or first.data.options.data_dir,
        test_limit=first.hierarchy.sizes[-1],
    )
    examples, _ = load_test_split(
        first.data.source, options, first.hierarchy, first.image_shape, trained_on=True
    )
    rows = [
        [f"`{row}`", layer, f"{length:.1e}", f"{gradient:.1e}"]
        for row, run in runs.items()
        for layer, length, gradient in _measure(examples, run)
    ]
    return [
        f"At initialisation, on {len(examples)} test images: the mean length of each layer's capsules, "
        "and the root mean square of the loss's gradient on the weights that make them.",
        table(["Row", "Layer", "Length", "Gradient"], rows, text_columns=2),
    ]


def _measure(examples: Split, run: RunFolder) -> Iterator[tuple[str, float, float]]:
    config, stored = run.read_checkpoint()
    model = config.build_model(torch.device("cpu"), "auto")  # the weights that the run started from
    assert isinstance(model, CapsNet)
    model.pixel_mean, model.pixel_std = stored["model"]["pixel_mean"], stored["model"]["pixel_std"]
    member = model.members[0]
    capsules: list[Tensor] = []
    for layer in (member.primary, *member.routed):
        layer.register_forward_hook(lambda module, inputs, output: capsules.append(output.detach()))

    images = model.standardise(examples.images(range(len(examples))))
    targets = [Target(level, level.amax(1)) for level in config.hierarchy.targets(examples.labels)]
    convolutions = [layer for layer in member.convolutions if isinstance(layer, nn.Conv2d)]
    weights = [layer.get_parameter("weight") for layer in (convolutions[-1], *member.routed)]
    gradients = torch.autograd.grad(model.loss(model(images, targets), images, targets), weights)

    names = ["primary", *["stacked"] * (len(member.routed) - 1), "class"]
    for name, output, gradient in zip(names, capsules, gradients, strict=True):
        # In float64, or the squares of what this is meant to show would underflow.
        yield (
            name,
            float(output.double().norm(dim=-1).mean()),
            float(gradient.double().square().mean().sqrt()),
        )
