"""The leaves of a hierarchy, and the scores of the paths that end in them."""

from collections.abc import Sequence

import torch

from hcapsnet.hierarchy.tree import MISSING, Hierarchy, Node, path_end


def log_path_scores(hierarchy: Hierarchy, scores: Sequence[torch.Tensor]) -> torch.Tensor:
    """float32 [N, paths]: the logarithm of the products that `decode_path` compares."""
    widths = tuple(level.shape[1] for level in scores)
    if widths != hierarchy.sizes:
        raise ValueError(f"scores have {widths} classes, but the hierarchy has {hierarchy.sizes}")
    paths = torch.tensor(hierarchy.paths, device=scores[0].device)
    total = factor = torch.zeros(scores[0].shape[0], len(paths), device=paths.device)
    for level, classes in zip(scores, paths.T, strict=True):
        log_scores = level.float().clamp_min(torch.finfo(torch.float32).tiny).log()
        factor = torch.where(classes == MISSING, factor, log_scores[:, classes])
        total = total + factor
    return total


def leaves_of(hierarchy: Hierarchy) -> list[Node]:
    """The classes where paths end."""
    return list(dict.fromkeys(map(path_end, hierarchy.paths)))


def leaf_indices(hierarchy: Hierarchy, rows: torch.Tensor) -> torch.Tensor:
    """int64 [N]: where in `leaves_of` each of `rows` [N, levels] ends; -1 if it stops above a leaf."""
    places = {leaf: place for place, leaf in enumerate(leaves_of(hierarchy))}
    found = [places.get(path_end(row), MISSING) if max(row) != MISSING else MISSING for row in rows.tolist()]
    return torch.tensor(found, dtype=torch.int64)
