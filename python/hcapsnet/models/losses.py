"""H-CapsNet's margin loss, how it weighs its levels, and a loss that ties them together."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hcapsnet.hierarchy import Hierarchy
from hcapsnet.models.base import Target
from hcapsnet_ext import MarginLoss


class LevelMargins(nn.Module):
    """The paper's loss: the weighted sum of each level's margin loss, over the images labelled there."""

    def __init__(self, hierarchy: Hierarchy) -> None:
        super().__init__()
        self.margin = MarginLoss(reduction="none")

    def forward(self, scores: Sequence[Tensor], targets: Sequence[Target], level_weights: Tensor) -> Tensor:
        margins = [t.mean(self.margin(s, t.classes)) for s, t in zip(scores, targets, strict=True)]
        return (level_weights * torch.stack(margins)).sum()


class ParentTable(nn.Module):
    """The parents of one level's classes. Called, it gives the loss that ties the two levels together."""

    indices: Tensor  # [K, P], which repeats a parent where a class has fewer than P

    def __init__(self, hierarchy: Hierarchy, level: int) -> None:
        super().__init__()
        with torch.device("cpu"):  # real values, also while a model is built on the meta device
            parents = [row.nonzero()[:, 0].tolist() for row in hierarchy.parents(level)]
        most = max(map(len, parents))
        self.register_buffer(
            "indices", torch.tensor([(row * most)[:most] for row in parents]), persistent=False
        )

    def forward(self, scores: Tensor, parent_scores: Tensor) -> Tensor:
        """The batch mean of Σₖ max(0, score of class k − score of its best parent)²."""
        best = parent_scores.index_select(1, self.indices.flatten()).unflatten(1, self.indices.shape).amax(-1)
        return (scores - best).relu().square().sum(1).mean()


def level_prior(sizes: Sequence[int], favour: str) -> list[float]:
    """Weights that sum to 1. The authors' code favours coarse levels, and their paper fine ones."""
    if favour == "equal" or len(sizes) == 1:
        return [1 / len(sizes)] * len(sizes)
    shares = [size / sum(sizes) for size in sizes]
    return shares if favour == "fine" else [(1 - share) / (len(sizes) - 1) for share in shares]


def dynamic_level_weights(
    prior: Sequence[float], accuracy: Sequence[float | None], previous: Sequence[float], total: float
) -> list[float]:
    """Share `total` among the levels in proportion to prior × error rate; `previous` if there is no error."""
    needs = [0.0 if right is None else (1 - right) * p for p, right in zip(prior, accuracy, strict=True)]
    return [total * need / sum(needs) for need in needs] if sum(needs) > 0 else list(previous)
