"""Probabilities in which a class has the sum of its leaves, calibrated by one temperature.

A leaf's odds are its best path's product of scores, to the power 1 / temperature. So the likeliest leaf is
the one that `decode_path` gives, whatever the temperature.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from hcapsnet.hierarchy.leaves import leaf_indices, leaves_of, log_path_scores, path_end
from hcapsnet.hierarchy.tree import MISSING, Hierarchy

_TEMPERATURES = (1e-3, 1e3)
_BISECTIONS = 24


def class_probabilities(hierarchy: Hierarchy, scores: Sequence[Tensor], temperature: float) -> list[Tensor]:
    """For each level, float32 [N, K]. A level sums to 1, less the leaves above it; in a DAG, to more."""
    leaves = (_log_leaf_scores(hierarchy, scores) / temperature).softmax(dim=1)
    # Indices are worked out in Python, so that an exported model holds them as constants.
    starts = [0, *accumulate(hierarchy.sizes)]
    pairs = [
        (leaf, starts[level] + index)
        for leaf, end in enumerate(leaves_of(hierarchy))
        for level, index in hierarchy.ancestors(*end)
    ]
    sources, columns = (torch.tensor(part, device=leaves.device) for part in zip(*pairs, strict=True))
    shares = leaves.index_select(1, sources)
    sums = leaves.new_zeros(leaves.shape[0], starts[-1]).scatter_add(1, columns.expand_as(shares), shares)
    return list(sums.clamp(max=1).split(list(hierarchy.sizes), dim=1))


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
    places = {leaf: place for place, leaf in enumerate(leaves_of(hierarchy))}
    ends = torch.tensor([places[path_end(path)] for path in hierarchy.paths], device=by_path.device)
    empty = by_path.new_full((by_path.shape[0], len(places)), -torch.inf)
    return empty.scatter_reduce(1, ends.expand_as(by_path), by_path, "amax")
