"""What the three convolutional baselines share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hcapsnet.models.base import Shape, Target
from hcapsnet.models.convolutions import StackBuilder, keras_initialise, scale_width, stem
from hcapsnet.settings import Count, Positive, Settings, Share

VGG_BLOCKS = ("C64 C64 P", "C128 C128 P", "C256 C256 P", "C512 C512 P")


@dataclass(frozen=True)
class CnnArchitecture(Settings):
    """docs/models.md describes each field."""

    width: Positive = 1.0
    max_side: Count = 64
    batch_norm_momentum: Share = 0.01
    dropout: Share = 0.5

    def convolutions(self, layout: str, shape: Shape) -> tuple[nn.Sequential, Shape]:
        return StackBuilder(self.width, self.batch_norm_momentum).build(layout, shape)

    def first_convolutions(self, layout: str, image_shape: Shape) -> tuple[nn.Sequential, Shape]:
        """`layout` behind as many strided convolutions as bring the image down to `max_side`."""
        return self.convolutions(stem(image_shape, self.max_side) + layout, image_shape)

    def dense_head(self, shape: Shape, units: int, classes: int) -> nn.Sequential:
        """Logits from a feature map, through two hidden layers."""
        head, features, units = nn.Sequential(nn.Flatten()), math.prod(shape), scale_width(units, self.width)
        for inputs in (features, units):
            norm = nn.BatchNorm1d(units, eps=1e-3, momentum=self.batch_norm_momentum)
            head.extend([nn.Linear(inputs, units), nn.ReLU(inplace=True), norm, nn.Dropout(self.dropout)])
        return keras_initialise(head.append(nn.Linear(units, classes)))


def phase_at(epoch: int, epochs: int, starts: Sequence[float]) -> int:
    """How many of `starts`, shares of the run, have passed. However short, a run ends in its last phase."""
    return sum(epoch / epochs >= start or epoch == epochs - 1 for start in starts)


def cross_entropy(log_probabilities: Tensor, target: Target) -> Tensor:
    return target.mean(-(target.distribution() * log_probabilities).sum(1))


def weighted_cross_entropy(logits: Sequence[Tensor], targets: Sequence[Target], weights: Tensor) -> Tensor:
    losses = [cross_entropy(z.float().log_softmax(1), t) for z, t in zip(logits, targets, strict=True)]
    return (weights * torch.stack(losses)).sum()
