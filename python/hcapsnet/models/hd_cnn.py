"""HD-CNN (Yan et al.): a classifier of groups weighs the answers of an expert for each group."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from hcapsnet.hierarchy import Hierarchy, path_end
from hcapsnet.models.base import Model, Output, Preset, PresetFactory, Shape, Target
from hcapsnet.models.cnn_parts import CnnArchitecture, cross_entropy, phase_at
from hcapsnet.models.convolutions import keras_initialise
from hcapsnet.models.leaves import Leaves
from hcapsnet.recipe import Recipe
from hcapsnet.settings import NonNegative, Share

GROUPS, EXPERTS, WHOLE = range(3)  # what each stage trains

# Network in Network: two blocks are shared, and each classifier has its own third.
_SHARED = "C192k5 C160k1 C96k1 P C192k5 C192k1 C192k1 P"
_REAR = "C192 C192k1"
_LEAST_PROBABILITY = 1e-12


@dataclass(frozen=True)
class HdCnnArchitecture(CnnArchitecture):
    # The shares of the run at which the experts' stage and the fine-tuning start.
    stage_starts: tuple[Share, Share] = (1 / 3, 2 / 3)
    consistency_weight: NonNegative = 20.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("stage_starts", self.stage_starts[0] <= self.stage_starts[1], "in rising order")


def paper(image_shape: Shape, train_images: int) -> Preset:
    recipe = Recipe(
        epochs=60,
        batch_size=128,
        optimizer="sgd",
        learning_rate=0.01,
        schedule="step",
        milestones=((2 / 3, 0.1),),
        mixup=0.0,
        shift=0.0,
    )
    return Preset(recipe, HdCnnArchitecture())


class Rear(nn.Module):
    """The last block and global average pooling, down to log-probabilities."""

    def __init__(self, shape: Shape, classes: int, options: HdCnnArchitecture) -> None:
        super().__init__()
        self.dropout = nn.Dropout(options.dropout)
        self.convolutions, shape = options.convolutions(_REAR, shape)
        self.classifier = keras_initialise(nn.Linear(shape[0], classes))

    def forward(self, features: Tensor) -> Tensor:
        pooled = self.convolutions(self.dropout(features)).mean((2, 3))
        return self.classifier(pooled).float().log_softmax(1)


class HdCnn(Model):
    """The groups are the level above the finest. A group of one class needs no expert."""

    architecture_class = HdCnnArchitecture
    presets: ClassVar[Mapping[str, PresetFactory]] = {"paper": paper}
    architecture: HdCnnArchitecture

    pair_groups: Tensor  # a group and one of its leaves, for every such pair, group by group
    pair_leaves: Tensor
    group_shares: Tensor  # of the training images
    experts_started: Tensor

    def __init__(
        self, hierarchy: Hierarchy, image_shape: Shape, architecture: HdCnnArchitecture, backend: str
    ) -> None:
        super().__init__(hierarchy, image_shape, architecture, backend)
        self.depth = max(1, len(hierarchy.sizes) - 1)
        self.groups, self.leaves = Leaves(hierarchy, self.depth), Leaves(hierarchy, len(hierarchy.sizes))
        group_of, leaf_of = (
            {node: n for n, node in enumerate(of.nodes)} for of in (self.groups, self.leaves)
        )
        pairs = {
            (group_of[path_end(path[: self.depth])], leaf_of[path_end(path)]) for path in hierarchy.paths
        }
        pair_groups, pair_leaves = torch.tensor(sorted(pairs)).T.contiguous()
        self.register_buffer("pair_groups", pair_groups, persistent=False)
        self.register_buffer("pair_leaves", pair_leaves, persistent=False)
        self.register_buffer("group_shares", torch.full((len(self.groups),), 1 / len(self.groups)))
        self.register_buffer("experts_started", torch.tensor(False))

        self.shared, shape = architecture.first_convolutions(_SHARED, image_shape)
        self.coarse = Rear(shape, len(self.groups), architecture)
        self.group_sizes = list(Counter(group for group, _ in sorted(pairs)).values())
        sizes = enumerate(self.group_sizes)
        self.experts = nn.ModuleDict({str(k): Rear(shape, n, architecture) for k, n in sizes if n > 1})

    def forward(self, images: Tensor, targets: Sequence[Target] | None = None) -> Output:
        features = self.shared(images)
        groups = self.coarse(features)
        untrained = self.training and self.stage == GROUPS
        within = torch.cat(
            [
                groups.new_zeros(groups.shape[0], size).log_softmax(1)
                if untrained or size == 1
                else self.experts[str(group)](features)
                for group, size in enumerate(self.group_sizes)
            ],
            dim=1,
        )
        joint = (groups.index_select(1, self.pair_groups) + within).exp()
        leaves = joint.new_zeros(joint.shape[0], len(self.leaves))
        leaves = leaves.scatter_add(1, self.pair_leaves.expand_as(joint), joint)
        sizes = self.hierarchy.sizes
        scores = [*self.groups.spread(groups.exp(), "sum")[: len(sizes) - 1], leaves[:, : sizes[-1]]]
        return Output(scores, extras={"groups": groups, "within": within, "leaves": leaves})

    def loss(self, output: Output, images: Tensor, targets: Sequence[Target]) -> Tensor:
        groups = output.extras["groups"]
        if self.stage == GROUPS:
            return cross_entropy(groups, self.groups.target(targets))
        target = self.leaves.target(targets)
        if self.stage == EXPERTS:  # an image counts for the experts of its own groups alone
            wanted = target.distribution().index_select(1, self.pair_leaves)
            return target.mean(-(wanted * output.extras["within"]).sum(1))
        drift = (self.group_shares - groups.exp().mean(0)).square().sum()
        fit = cross_entropy(output.extras["leaves"].clamp(min=_LEAST_PROBABILITY).log(), target)
        return fit + self.architecture.consistency_weight / 2 * drift

    def start_run(self, labels: Tensor) -> None:
        rows, counts = labels.to(self.group_shares.device).unique(dim=0, return_counts=True)
        levels = [Target(level, level.amax(1)) for level in self.hierarchy.targets(rows)]
        images = counts.float() @ self.groups.target(levels).distribution()
        self.group_shares.copy_(images / images.sum().clamp(min=1))

    def start_epoch(self, epoch: int, epochs: int) -> None:
        self.stage = phase_at(epoch, epochs, self.architecture.stage_starts) if self.experts else GROUPS
        if self.stage != GROUPS and not self.experts_started:
            self.experts_started.fill_(True)
            for expert in self.experts.values():
                assert isinstance(expert, Rear)
                expert.convolutions.load_state_dict(self.coarse.convolutions.state_dict())
        for part, resting in ((self.shared, EXPERTS), (self.coarse, EXPERTS), (self.experts, GROUPS)):
            part.requires_grad_(self.stage != resting).train(self.stage != resting)
        self.level_weights.zero_()[self.depth - 1 if self.stage == GROUPS else -1] = 1
