"""Probabilities in which a class has the sum of its leaves, calibrated by one temperature.

A leaf's odds are its best path's product of scores, to the power 1 / temperature. So the likeliest leaf is
the one that `decode_path` gives, whatever the temperature.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hcapsnet.hierarchy.leaves import leaf_indices, leaves_of, log_path_scores
from hcapsnet.hierarchy.tree import MISSING, Hierarchy

_TEMPERATURES = (1e-3, 1e3)
_BISECTIONS = 24


def class_probabilities(hierarchy: Hierarchy, scores: Sequence[Tensor], temperature: float) -> list[Tensor]:
    """For each level, float32 [N, K]. A level sums to 1, less the leaves above it; in a DAG, to more."""
    leaves = (_log_leaf_scores(hierarchy, scores) / temperature).softmax(dim=1)
    pairs = [
        (leaf, *above) for leaf, end in enumerate(leaves_of(hierarchy)) for above in hierarchy.ancestors(*end)
    ]
    sources, levels, classes = torch.tensor(pairs, device=leaves.device).T
    return [
        leaves.new_zeros(len(leaves), size)
        .index_add(1, classes[levels == level], leaves[:, sources[levels == level]])
        .clamp(max=1)
        for level, size in enumerate(hierarchy.sizes)
    ]


def fit_temperature(hierarchy: Hierarchy, scores: Sequence[Tensor], labels: Tensor) -> float | None:
    """The temperature that makes `labels` [N, levels] likeliest; None if none of them reaches a leaf."""
    true = leaf_indices(hierarchy, labels)
    logits, true = _log_leaf_scores(hierarchy, scores)[true != MISSING], true[true != MISSING]
    if not len(true):
        return None
    # Laplace's rule: N images without a mistake do not show that there will never be one.
    doubt = 1 / (len(true) + 2)
    wanted = (1 - doubt) * logits.gather(1, true[:, None]).mean() + doubt * logits.mean()
    # At the optimum the expected logit is the observed one, and it falls as the temperature rises.
    low, high = _TEMPERATURES
    for _ in range(_BISECTIONS):
        middle = (low * high) ** 0.5
        too_sure = ((logits / middle).softmax(dim=1) * logits).sum(dim=1).mean() > wanted
        low, high = (middle, high) if too_sure else (low, middle)
    return (low * high) ** 0.5


def _log_leaf_scores(hierarchy: Hierarchy, scores: Sequence[Tensor]) -> Tensor:
    by_path = log_path_scores(hierarchy, scores)
    ends = leaf_indices(hierarchy, torch.tensor(hierarchy.paths)).to(by_path.device)
    empty = by_path.new_full((len(by_path), int(ends.max()) + 1), -torch.inf)
    return empty.scatter_reduce(1, ends.expand_as(by_path), by_path, "amax")
