"""For models that predict only the ends of a hierarchy's paths, from which the upper levels follow."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor, nn

from hcapsnet.hierarchy import Hierarchy, path_end
from hcapsnet.models.base import Target

# Breaks ties between a class's parents in favour of one listed path, so that the argmaxes form a path.
_OTHER_PARENTS = 1 - 1e-6


class Leaves(nn.Module):
    """The classes where paths end, if the hierarchy is cut below its first `depth` levels.

    The deepest level's classes come first and in order, then those of branches that end early.
    """

    columns: Tensor  # of the leaves, among the classes of all levels side by side
    pair_leaves: Tensor  # a leaf and the column of an ancestor, for every such pair
    pair_columns: Tensor
    pair_factors: Tensor

    def __init__(self, hierarchy: Hierarchy, depth: int) -> None:
        super().__init__()
        self.sizes = list(hierarchy.sizes[:depth])
        ends = {path_end(path[:depth]) for path in hierarchy.paths}
        self.nodes = sorted(ends, key=lambda node: (-node[0], node[1]))
        starts = [0, *accumulate(self.sizes)]
        pairs = [
            (leaf, starts[level] + index, 1.0 if hierarchy.lineage(*node)[level] == index else _OTHER_PARENTS)
            for leaf, node in enumerate(self.nodes)
            for level, index in sorted(hierarchy.ancestors(*node))
        ]
        tables = dict(
            zip(("pair_leaves", "pair_columns", "pair_factors"), zip(*pairs, strict=True), strict=True)
        )
        tables["columns"] = tuple(starts[level] + index for level, index in self.nodes)
        for name, values in tables.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def __len__(self) -> int:
        return len(self.nodes)

    def target(self, targets: Sequence[Target]) -> Target:
        """The labels over the leaves. An image whose label stops above a leaf counts as unlabelled."""
        shares = torch.cat([level.classes * level.known[:, None] for level in targets], dim=1)
        shares = shares.index_select(1, self.columns)
        known = shares.sum(1).clamp(max=1)
        return Target(shares / known.clamp(min=1e-6)[:, None], known)

    def spread(self, scores: Tensor, reduce: Literal["amax", "sum"]) -> list[Tensor]:
        """Each level's scores from the leaves' [B, leaves]: a class gets the best or the sum of its own."""
        values = scores.float().index_select(1, self.pair_leaves) * self.pair_factors
        empty = values.new_zeros(values.shape[0], sum(self.sizes))
        spread = empty.scatter_reduce(1, self.pair_columns.expand_as(values), values, reduce)
        return list(spread.split(self.sizes, dim=1))
