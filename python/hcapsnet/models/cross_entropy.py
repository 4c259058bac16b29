"""Cross-entropy on a hierarchy's scores, which learns many classes faster than the margin loss."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from hcapsnet.hierarchy import Hierarchy
from hcapsnet.models.base import Target
from hcapsnet.models.leaves import Leaves

_SMOOTHING = 0.1


class HierarchicalCrossEntropy(nn.Module):
    """Each level's cross-entropy, plus one over the leaves. Each level's scores sum to 1.

    A leaf's score is the geometric mean along its path, which is how `decode_path` ranks it. Without that
    term the levels count the same evidence twice, and leaves of different depths are never compared.
    """

    columns: Tensor  # [leaves, levels]: each path among the classes of all levels side by side

    def __init__(self, hierarchy: Hierarchy) -> None:
        super().__init__()
        self.leaves = Leaves(hierarchy, len(hierarchy.sizes))
        starts, levels = [0, *accumulate(hierarchy.sizes)], range(len(hierarchy.sizes))
        columns = [
            [starts[min(level, end)] + hierarchy.lineage(end, index)[min(level, end)] for level in levels]
            for end, index in self.leaves.nodes
        ]
        self.register_buffer("columns", torch.tensor(columns), persistent=False)

    def forward(self, scores: Sequence[Tensor], targets: Sequence[Target], level_weights: Tensor) -> Tensor:
        logits = [level.clamp_min(1e-30).log() for level in scores]
        by_level = torch.stack(list(map(_smoothed, logits, targets)))
        by_leaf = (
            torch.cat(logits, 1).index_select(1, self.columns.flatten()).unflatten(1, self.columns.shape)
        )
        return (level_weights * by_level).sum() + _smoothed(by_leaf.mean(2), self.leaves.target(targets))


def _smoothed(logits: Tensor, target: Target) -> Tensor:
    wanted = (1 - _SMOOTHING) * target.distribution() + _SMOOTHING / logits.shape[1]
    return target.mean(-(wanted * logits.log_softmax(1)).sum(1))
