"""B-CNN (Zhu and Bain): coarser levels branch off a VGG network earlier, and are trained first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from hcapsnet.hierarchy import Hierarchy
from hcapsnet.models.base import Model, Output, Preset, PresetFactory, Shape, Target, for_each_level
from hcapsnet.models.cnn_parts import (
    VGG_BLOCKS,
    CnnArchitecture,
    phase_at,
    weighted_cross_entropy,
)
from hcapsnet.recipe import Recipe
from hcapsnet.settings import Share

_HEADS = ((1, 256), (2, 512), (3, 1024))  # the block that each reads, from 0, and its hidden units
_PUBLISHED_WEIGHTS = ((0.98, 0.01, 0.01), (0.1, 0.8, 0.1), (0.1, 0.2, 0.7), (0.0, 0.0, 1.0))


@dataclass(frozen=True)
class BCnnArchitecture(CnnArchitecture):
    # The shares of the run at which the loss weights first change, and change for the last time.
    weight_changes: tuple[Share, Share] = (9 / 60, 29 / 60)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("weight_changes", self.weight_changes[0] <= self.weight_changes[1], "in rising order")


def paper(image_shape: Shape, train_images: int) -> Preset:
    recipe = Recipe(
        epochs=60,
        batch_size=128,
        optimizer="nesterov",
        learning_rate=0.003,
        schedule="step",
        milestones=((41 / 60, 1 / 6), (51 / 60, 1 / 30)),
        mixup=0.0,
        shift=0.0,
    )
    return Preset(recipe, BCnnArchitecture())


def cifar100(image_shape: Shape, train_images: int) -> Preset:
    recipe = paper(image_shape, train_images).recipe
    recipe = replace(recipe, epochs=80, learning_rate=0.001, milestones=((56 / 80, 0.2), (71 / 80, 0.05)))
    return Preset(recipe, BCnnArchitecture(weight_changes=(14 / 80, 34 / 80)))


def loss_weight_phases(levels: int) -> Sequence[Sequence[float]]:
    """A phase led by each level in turn, then one for the finest level alone."""
    if levels == len(_HEADS):
        return _PUBLISHED_WEIGHTS
    if levels == 1:
        return [[1.0]]
    led = [
        [0.8 if level == leader else 0.2 / (levels - 1) for level in range(levels)]
        for leader in range(levels)
    ]
    return [*led, [0.0] * (levels - 1) + [1.0]]


class BCnn(Model):
    architecture_class = BCnnArchitecture
    presets: ClassVar[Mapping[str, PresetFactory]] = {"paper": paper, "cifar100": cifar100}
    architecture: BCnnArchitecture

    def __init__(
        self, hierarchy: Hierarchy, image_shape: Shape, architecture: BCnnArchitecture, backend: str
    ) -> None:
        super().__init__(hierarchy, image_shape, architecture, backend)
        block, shape = architecture.first_convolutions(VGG_BLOCKS[0], image_shape)
        self.blocks, shapes = nn.ModuleList([block]), [shape]
        for layout in VGG_BLOCKS[1:]:
            block, shape = architecture.convolutions(layout, shape)
            self.blocks.append(block)
            shapes.append(shape)
        heads = for_each_level(_HEADS, len(hierarchy.sizes))
        self.sources = [source for source, _ in heads]
        self.heads = nn.ModuleList(
            architecture.dense_head(shapes[source], units, classes)
            for (source, units), classes in zip(heads, hierarchy.sizes, strict=True)
        )

    def forward(self, images: Tensor, targets: Sequence[Target] | None = None) -> Output:
        maps = [images]
        for block in self.blocks:
            maps.append(block(maps[-1]))
        logits = [head(maps[source + 1]) for head, source in zip(self.heads, self.sources, strict=True)]
        return Output([level.float().softmax(1) for level in logits], extras={"logits": logits})

    def loss(self, output: Output, images: Tensor, targets: Sequence[Target]) -> Tensor:
        return weighted_cross_entropy(output.extras["logits"], targets, self.level_weights)

    def start_epoch(self, epoch: int, epochs: int) -> None:
        phases = loss_weight_phases(len(self.heads))
        first, last = self.architecture.weight_changes
        changes = len(phases) - 1
        # Less a hair, so that rounding never delays a change that falls on the start of an epoch.
        starts = [first + (last - first) * change / (changes - 1) - 1e-9 for change in range(changes)]
        self.level_weights.copy_(torch.tensor(phases[phase_at(epoch, epochs, starts)]))
