"""Hierarchical and per-level metrics. Levels below a sample's deepest label are left out of all of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from statistics import fmean
from typing import Any

import numpy as np
import torch

from hcapsnet.errors import UsageError
from hcapsnet.hierarchy import MISSING, Hierarchy, Node, path_end
from hcapsnet.hierarchy.leaves import leaf_indices, leaves_of

# Rows of class names or indices, coarsest level first. None, "", -1 or a short row mean no class.
Rows = Sequence[Sequence[str | int | None]] | np.ndarray | torch.Tensor

_ROWS_AT_ONCE = 4096  # bounds the [rows, classes] tensors


@dataclass(frozen=True)
class LevelMetrics:
    """One level's results. The four figures are from 0 to 1, or None if no sample is labelled there.

    Precision, recall and F1 are weighted by `support`, each class's number of samples. `confusion` is
    int64 [true, predicted]; a sample with no prediction on this level counts in `support` alone.
    """

    accuracy: float | None
    precision: float | None
    recall: float | None
    f1: float | None
    support: torch.Tensor
    confusion: torch.Tensor


def hierarchical_metrics(hierarchy: Hierarchy, true: Rows, pred: Rows) -> dict[str, float]:
    """`precision`, `recall`, `f1`, `consistency` and `exact_match`, each a mean over samples from 0 to 1.

    The first three compare the true classes and their ancestors with the predicted classes and theirs.
    A prediction is consistent if it follows a listed path, and exact if it also reaches the true class.
    """
    true, pred = _labelled_pairs(hierarchy, true, pred)
    depth = ((true != MISSING) * torch.arange(1, true.shape[1] + 1)).amax(dim=1, keepdim=True)
    pred = pred.masked_fill(torch.arange(true.shape[1]) >= depth, MISSING)

    counts = []
    for true_rows, pred_rows in _chunks(true, pred):
        wanted, given = (torch.cat(hierarchy.targets(rows), dim=1) for rows in (true_rows, pred_rows))
        counts.append(torch.stack([(wanted * given).sum(dim=1), wanted.sum(dim=1), given.sum(dim=1)]))
    shared, wanted, given = torch.cat(counts, dim=1).double()

    levels = len(hierarchy.sizes)
    starts = {
        path[:end] + (MISSING,) * (levels - end) for path in hierarchy.paths for end in range(levels + 1)
    }
    consistent = torch.tensor([tuple(row) in starts for row in pred.tolist()])
    per_sample = {
        "precision": shared / given.clamp_min(1),
        "recall": shared / wanted,
        "f1": 2 * shared / (wanted + given),
        "consistency": consistent,
        "exact_match": consistent & (pred == true).gather(1, depth - 1).squeeze(1),
    }
    return {name: values.double().mean().item() for name, values in per_sample.items()}


def level_metrics(hierarchy: Hierarchy, true: Rows, pred: Rows) -> dict[str, LevelMetrics]:
    """Each level's metrics, by level name. In a DAG, any ancestor of the true class is right."""
    true, pred = _labelled_pairs(hierarchy, true, pred)
    credited = torch.cat([_credited_labels(hierarchy, *rows) for rows in _chunks(true, pred)])
    return {
        name: _one_level(credited[:, level], pred[:, level], hierarchy.sizes[level])
        for level, name in enumerate(hierarchy.level_names)
    }


def leaf_metrics(hierarchy: Hierarchy, true: Rows, pred: Rows) -> dict[str, Any]:
    """How often a prediction ends at the true leaf, and how far off it is when it does not.

    Only the samples whose label reaches a leaf are counted.

    Args:
        hierarchy: the classes.
        true: a row of class names or indices for each sample, [N, levels].
        pred: the predictions, in the same form.

    Returns:
        `images`, `accuracy`, `mean_recall`, `severity` and `classes`. `severity` is the mean height of the
        lowest common ancestor of the true and the predicted class, over the wrong answers; it is None if
        there are none. `classes` has each leaf's `level`, `name`, `images`, `recall` and how often it was
        `predicted`, the worst first. A leaf with no sample is in neither that nor `mean_recall`.

    Example:
        >>> h = Hierarchy.from_rows(["group", "kind"], [["pet", "cat"], ["pet", "dog"], ["tree", "oak"]])
        >>> found = leaf_metrics(h, [["pet", "cat"]] * 2, [["pet", "dog"], ["tree", "oak"]])
        >>> found["accuracy"], found["severity"]
        (0.0, 1.5)
    """
    true_rows, pred_rows = _labelled_pairs(hierarchy, true, pred)
    true, pred = leaf_indices(hierarchy, true_rows), leaf_indices(hierarchy, pred_rows)
    wrong = (true != MISSING) & (true != pred)
    true, pred, leaves = true[true != MISSING], pred[true != MISSING], leaves_of(hierarchy)
    support, right, predicted = (
        torch.bincount(found, minlength=len(leaves)).tolist()
        for found in (true, true[true == pred], pred[pred != MISSING])
    )
    classes: list[dict[str, Any]] = [
        {
            "level": hierarchy.level_names[level],
            "name": hierarchy.classes[level][index],
            "images": support[leaf],
            "recall": right[leaf] / support[leaf],
            "predicted": predicted[leaf],
        }
        for leaf, (level, index) in enumerate(leaves)
        if support[leaf]
    ]
    return {
        "images": len(true),
        "accuracy": sum(right) / len(true) if classes else None,
        "mean_recall": fmean(leaf["recall"] for leaf in classes) if classes else None,
        "severity": _severity(hierarchy, true_rows[wrong], pred_rows[wrong]) if wrong.any() else None,
        "classes": sorted(classes, key=lambda leaf: (leaf["recall"], -leaf["images"])),
    }


def judge(hierarchy: Hierarchy, true: torch.Tensor, pred: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two bool [N, levels]: whether a sample is labelled on a level, and whether it is right there."""
    credited = torch.cat([_credited_labels(hierarchy, *rows) for rows in _chunks(true, pred)])
    return credited != MISSING, (credited != MISSING) & (credited == pred)


def _severity(hierarchy: Hierarchy, true: torch.Tensor, pred: torch.Tensor) -> float:
    """A class's height is the longest way down to a leaf. Above the top level lies one common root."""
    heights: dict[Node, int] = {}
    for path in hierarchy.paths:
        end, _ = path_end(path)
        for node in enumerate(path[: end + 1]):
            heights[node] = max(heights.get(node, 0), end - node[0])

    def above(row: list[int]) -> set[Node]:
        return hierarchy.ancestors(*path_end(row)) if max(row) != MISSING else set()

    return fmean(
        min(map(heights.__getitem__, above(wanted) & above(given)), default=len(hierarchy.sizes))
        for wanted, given in zip(true.tolist(), pred.tolist(), strict=True)
    )


def _credited_labels(hierarchy: Hierarchy, true: torch.Tensor, pred: torch.Tensor) -> torch.Tensor:
    """The one true class that a sample counts under: the predicted one if that is right."""
    columns = []
    for valid, label, guess in zip(hierarchy.targets(true), true.T, pred.T, strict=True):
        right = (guess != MISSING) & (valid.gather(1, guess.clamp_min(0)[:, None]).squeeze(1) > 0)
        implied = valid.argmax(dim=1).masked_fill(valid.sum(dim=1) == 0, MISSING)
        columns.append(torch.where(right, guess, torch.where(label == MISSING, implied, label)))
    return torch.stack(columns, dim=1)


def _one_level(true: torch.Tensor, pred: torch.Tensor, size: int) -> LevelMetrics:
    answered = (true != MISSING) & (pred != MISSING)
    support = torch.bincount(true[true != MISSING], minlength=size)
    confusion = torch.bincount(true[answered] * size + pred[answered], minlength=size * size).view(size, size)
    if not support.any():
        return LevelMetrics(None, None, None, None, support, confusion)
    right, predicted = confusion.diagonal().double(), confusion.sum(dim=0)
    weights = support.double() / support.sum()
    accuracy = (right.sum() / support.sum()).item()
    precision = (weights * right / predicted.clamp_min(1)).sum().item()
    f1 = (weights * 2 * right / (support + predicted).clamp_min(1)).sum().item()
    # Weighting each class's recall by its support gives the accuracy.
    return LevelMetrics(accuracy, precision, accuracy, f1, support, confusion)


def _chunks(true: torch.Tensor, pred: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return zip(true.split(_ROWS_AT_ONCE), pred.split(_ROWS_AT_ONCE), strict=True)


def _labelled_pairs(hierarchy: Hierarchy, true: Rows, pred: Rows) -> tuple[torch.Tensor, torch.Tensor]:
    true, pred = _as_indices(hierarchy, true, "true"), _as_indices(hierarchy, pred, "pred")
    if len(true) != len(pred):
        raise UsageError(f"true has {len(true)} rows but pred has {len(pred)}")
    labelled = (true != MISSING).any(dim=1)
    if not labelled.any():
        raise UsageError("true holds no labelled sample")
    return true[labelled], pred[labelled]


def _as_indices(hierarchy: Hierarchy, rows: Rows, argument: str) -> torch.Tensor:
    levels = len(hierarchy.sizes)
    if not isinstance(rows, torch.Tensor):
        encoded = [_encode(hierarchy, row, f"{argument}[{number}]") for number, row in enumerate(rows)]
        rows = torch.tensor(encoded, dtype=torch.int64).view(-1, levels)
    if rows.ndim != 2 or rows.shape[1] != levels or rows.is_floating_point():
        raise UsageError(f"{argument} must be integers [N, {levels}], not {rows.dtype} {list(rows.shape)}")
    rows = rows.to("cpu", torch.int64)
    outside = (rows < MISSING) | (rows >= torch.tensor(hierarchy.sizes))
    if outside.any():
        number, level = outside.nonzero()[0].tolist()
        raise UsageError(
            f"{argument}[{number}]: level {hierarchy.level_names[level]!r} has no class {rows[number, level]}"
        )
    return rows


def _encode(hierarchy: Hierarchy, row: Any, where: str) -> list[int]:
    levels = len(hierarchy.sizes)
    if isinstance(row, str) or not hasattr(row, "__len__") or len(row) > levels:
        raise UsageError(f"{where} must be a row of at most {levels} classes, not {row!r}")
    indices = [MISSING] * levels
    for level, cell in enumerate(row.tolist() if hasattr(row, "tolist") else row):
        if isinstance(cell, Integral):
            indices[level] = int(cell)
        elif isinstance(cell, str) and cell:
            indices[level] = _index_of(hierarchy, level, cell, indices[level - 1], where)
        elif cell not in (None, ""):
            raise UsageError(f"{where}: {cell!r} is neither a class name nor an index")
    return indices


def _index_of(hierarchy: Hierarchy, level: int, name: str, parent: int, where: str) -> int:
    found = hierarchy.find(level, name)
    if not found:
        raise UsageError(f"{where}: level {hierarchy.level_names[level]!r} has no class {name!r}")
    fitting = [index for index in found if (level - 1, parent) in hierarchy.ancestors(level, index)] or found
    if len(fitting) > 1:
        choices = " or ".join(repr(hierarchy.classes[level][index]) for index in fitting)
        raise UsageError(f"{where}: {name!r} is ambiguous; write {choices}")
    return fitting[0]
