"""Where a model goes wrong: confusion matrices, and its most confident mistakes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hcapsnet.data import Split
from hcapsnet.decoding import chosen_scores
from hcapsnet.hierarchy import MISSING, Hierarchy
from hcapsnet.metrics import LevelMetrics, judge, level_metrics
from hcapsnet.report.pictures import picture

_MOST_CLASSES_IN_A_TABLE = 120
_MOST_PIXELS = 1000
_PAIRS = 10
_MISTAKES = 18


class ConfusionRow(NamedTuple):
    name: str
    group: str  # its parent's name on the group's first row, else empty
    group_size: int  # on that first row, else 0
    counts: list[int]
    support: int


class Confusion(NamedTuple):
    level: str
    size: int
    rows: list[ConfusionRow]  # empty if there are too many classes for a table
    picture: str | None  # in the table's place
    pairs: list[tuple[str, str, int]]  # the commonest mix-ups: true class, predicted class, images


class Guess(NamedTuple):
    name: str
    score: float
    wrong: bool


class Mistake(NamedTuple):
    picture: str
    file: str
    true: list[str]
    predicted: list[Guess]


def confusions(hierarchy: Hierarchy, labels: Tensor, predicted: Tensor) -> list[Confusion]:
    """A matrix for each level with labelled images and several classes. Siblings stand together."""
    levels = level_metrics(hierarchy, labels, predicted).values()
    return [
        _confusion(hierarchy, level, found)
        for level, found in enumerate(levels)
        if found.support.any() and len(found.support) > 1
    ]


def _confusion(hierarchy: Hierarchy, level: int, found: LevelMetrics) -> Confusion:
    size = hierarchy.sizes[level]
    order = sorted(range(size), key=lambda index: hierarchy.lineage(level, index))
    names = [hierarchy.classes[level][index] for index in order]
    counts, support = found.confusion[order][:, order], found.support[order]

    most, places = counts.clone().fill_diagonal_(0).flatten().topk(min(_PAIRS, size * size))
    ranked = sorted(zip((-most).tolist(), places.tolist(), strict=True))
    pairs = [(names[place // size], names[place % size], -count) for count, place in ranked if count]
    if size > _MOST_CLASSES_IN_A_TABLE:
        shares = (counts / support.clamp_min(1)[:, None])[None]
        shades = 1 - torch.nn.functional.adaptive_max_pool2d(shares, min(size, _MOST_PIXELS)).sqrt()
        return Confusion(hierarchy.level_names[level], size, [], picture(shades, _MOST_PIXELS), pairs)

    groups = [
        hierarchy.classes[level - 1][hierarchy.lineage(level, i)[level - 1]] if level else "" for i in order
    ]
    rows = []
    for row, (name, group) in enumerate(zip(names, groups, strict=True)):
        heading = (group, groups.count(group)) if groups.index(group) == row else ("", 0)
        rows.append(ConfusionRow(name, *heading, counts[row].tolist(), int(support[row])))
    return Confusion(hierarchy.level_names[level], size, rows, None, pairs)


def confident_mistakes(
    hierarchy: Hierarchy, split: Split, scores: Sequence[Tensor], predicted: Tensor
) -> list[Mistake]:
    """The wrong predictions whose coarsest wrong class scores highest, shared out among the levels."""
    labelled, right = judge(hierarchy, split.labels, predicted)
    # A path that ends too early is wrong at its last class.
    short = (labelled & (predicted == MISSING)).roll(-1, dims=1)
    wrong = (predicted != MISSING) & labelled & (short | ~right)
    chosen = chosen_scores(scores, predicted)
    first = wrong & (wrong.cumsum(dim=1) == 1)
    # Scores compare only within a level, so the levels take turns.
    turns = sorted(
        (turn, level, index)
        for level, ranked in enumerate(chosen.argsort(dim=0, descending=True, stable=True).T)
        for turn, index in enumerate(ranked[first[ranked, level]][:_MISTAKES].tolist())
    )
    shown = [index for _, _, index in sorted(turns[:_MISTAKES], key=lambda place: place[1])]

    mistakes = []
    for index, pixels in zip(shown, split.images(shown), strict=True):
        names = hierarchy.names_of(predicted[index].tolist())
        guesses = list(map(Guess, names, chosen[index].tolist(), wrong[index].tolist()))
        true = hierarchy.names_of(split.labels[index].tolist())
        mistakes.append(Mistake(picture(pixels), split.names[index], true, guesses))
    return mistakes
