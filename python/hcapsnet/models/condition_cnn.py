"""Condition-CNN (Kolisnik, Hogan and Zulkernine): each level's answer is a prior for the next one's."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn

from hcapsnet.hierarchy import Hierarchy
from hcapsnet.models.base import Model, Output, Preset, PresetFactory, Shape, Target, for_each_level
from hcapsnet.models.cnn_parts import (
    VGG_BLOCKS,
    CnnArchitecture,
    weighted_cross_entropy,
)
from hcapsnet.recipe import Recipe

_BRANCH = "C512 C512 C512"
_HIDDEN_UNITS = (256, 1024, 4096)


def paper(image_shape: Shape, train_images: int) -> Preset:
    recipe = Recipe(batch_size=128, optimizer="sgd", schedule="step", mixup=0.0, shift=0.0)
    return Preset(recipe, CnnArchitecture())


class ConditionCnn(Model):
    architecture_class = CnnArchitecture
    presets: ClassVar[Mapping[str, PresetFactory]] = {"paper": paper}

    def __init__(
        self, hierarchy: Hierarchy, image_shape: Shape, architecture: CnnArchitecture, backend: str
    ) -> None:
        super().__init__(hierarchy, image_shape, architecture, backend)
        sizes = hierarchy.sizes
        self.trunk, shape = architecture.first_convolutions(" ".join(VGG_BLOCKS), image_shape)
        self.branches = nn.ModuleList()
        for units, classes in zip(for_each_level(_HIDDEN_UNITS, len(sizes)), sizes, strict=True):
            convolutions, inner = architecture.convolutions(_BRANCH, shape)
            self.branches.append(nn.Sequential(convolutions, architecture.dense_head(inner, units, classes)))
        # For each level below the first: [parents, children].
        self.conditions = nn.ParameterList(map(torch.zeros, pairwise(sizes)))

    def forward(self, images: Tensor, targets: Sequence[Target] | None = None) -> Output:
        features = self.trunk(images)
        logits = [branch(features).float() for branch in self.branches]
        for above, condition in enumerate(self.conditions):
            parents = logits[above].softmax(1) if targets is None else targets[above].distribution()
            logits[above + 1] = logits[above + 1].relu() + parents @ condition
        return Output([level.softmax(1) for level in logits], extras={"logits": logits})

    def loss(self, output: Output, images: Tensor, targets: Sequence[Target]) -> Tensor:
        return weighted_cross_entropy(output.extras["logits"], targets, self.level_weights)

    def after_step(self) -> None:
        for condition in self.conditions:
            condition.clamp_(min=0)
            condition /= condition.norm(dim=1, keepdim=True).clamp(min=1e-7)
