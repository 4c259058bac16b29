"""From each level's scores to predicted classes.

`scores` holds one [N, K] tensor for each level, from 0 to 1: capsule lengths or probabilities.
Predictions are int64 [N, levels] on the same device, with -1 where no class is given.
"""

from collections.abc import Sequence

import torch

from hcapsnet.hierarchy import MISSING, Hierarchy
from hcapsnet.hierarchy.leaves import leaf_indices, log_path_scores


def decode_argmax(scores: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each level's best class on its own, as in the H-CapsNet paper. The levels may disagree."""
    return torch.stack([level.argmax(dim=1) for level in scores], dim=1)


def decode_path(hierarchy: Hierarchy, scores: Sequence[torch.Tensor]) -> torch.Tensor:
    """The listed path with the largest product of scores, so that the levels always agree.

    A path that ends early counts its leaf's score again for each level that it lacks. Every product
    then has as many factors, and being short neither helps nor harms.
    """
    paths = torch.tensor(hierarchy.paths, device=scores[0].device)
    return paths[log_path_scores(hierarchy, scores).argmax(dim=1)]


def decode_best_paths(hierarchy: Hierarchy, scores: Sequence[torch.Tensor], k: int) -> list[torch.Tensor]:
    """`decode_path`'s prediction, then the best path to each next best leaf: k in all, or every leaf."""
    paths, total = torch.tensor(hierarchy.paths), log_path_scores(hierarchy, scores)
    paths, ends = paths.to(total.device), leaf_indices(hierarchy, paths).to(total.device)
    ranked = []
    for _ in range(min(k, int(ends.max()) + 1)):
        best = total.argmax(dim=1)
        ranked.append(paths[best])
        total = total.masked_fill(ends == ends[best, None], -torch.inf)
    return ranked


def chosen_scores(scores: Sequence[torch.Tensor], predicted: torch.Tensor) -> torch.Tensor:
    """float32 [N, levels]: the score of each predicted class, and NaN where there is none."""
    columns = [level.gather(1, predicted[:, [i]].clamp_min(0)).float() for i, level in enumerate(scores)]
    return torch.cat(columns, dim=1).masked_fill(predicted == MISSING, torch.nan)


def stop_when_unsure(
    scores: Sequence[torch.Tensor], predicted: torch.Tensor, min_score: float
) -> torch.Tensor:
    """Cut each prediction after its deepest class that scores at least `min_score`.

    A confident class vouches for its ancestors, so they stay whatever their own scores.
    """
    confident = chosen_scores(scores, predicted) >= min_score
    confident_here_or_below = confident.flip(1).cumsum(1).flip(1) > 0
    return predicted.masked_fill(~confident_here_or_below, MISSING)
