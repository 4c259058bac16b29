import json
from pathlib import Path

import numpy as np
import pytest
import torch

from hcapsnet import Hierarchy, hierarchical_metrics
from hcapsnet.errors import UsageError
from hcapsnet.metrics import leaf_metrics, level_metrics

KNOWN = json.loads(
    (Path(__file__).parents[2] / "support" / "known_answers" / "metrics-cifar10.json").read_text()
)
CAT = ["animal", "pet", "cat"]
HORSE = ["animal", "hoofed", "horse"]


def one(hierarchy, true, pred):
    """precision, recall, f1, consistency and exact match of a single sample."""
    return tuple(hierarchical_metrics(hierarchy, [true], [pred]).values())


@pytest.mark.parametrize("form", ["names", "name array", "lists", "array", "tensor", "many chunks"])
def test_the_authors_figures(tree, form):
    def convert(rows):
        indices = [[tree.classes[level].index(name) for level, name in enumerate(row)] for row in rows]
        return {
            "names": rows,
            "name array": np.array(rows),
            "lists": indices,
            "array": np.array(indices, dtype=np.uint8),
            "tensor": torch.tensor(indices),
            "many chunks": torch.tensor(indices).repeat(45, 1),
        }[form]

    true, pred = convert(KNOWN["true"]), convert(KNOWN["pred"])
    assert hierarchical_metrics(tree, true, pred) == pytest.approx(KNOWN["hierarchical"], abs=1e-12)
    for name, level in level_metrics(tree, true, pred).items():
        figures = [level.accuracy, level.precision, level.recall, level.f1]
        assert figures == pytest.approx(list(KNOWN["per_level"][name].values()), abs=1e-12)


def test_a_wrong_leaf_brings_its_own_ancestors(tree):
    assert one(tree, CAT, ["animal", "pet", "truck"]) == pytest.approx((2 / 5, 2 / 3, 0.5, 0, 0))
    assert one(tree, CAT, ["transport", "road", "truck"]) == (0, 0, 0, 1, 0)


def test_either_path_of_a_dag_is_right(dag):
    by_road, mixed = ["transport", "road", "horse"], ["animal", "road", "horse"]
    assert one(dag, HORSE, by_road) == (1, 1, 1, 1, 1)
    assert one(dag, HORSE, mixed) == (1, 1, 1, 0, 0)
    assert one(dag, HORSE, ["transport", "road", "truck"]) == pytest.approx((2 / 3, 2 / 5, 0.5, 1, 0))
    levels = level_metrics(dag, [HORSE, HORSE], [by_road, CAT])
    assert [level.accuracy for level in levels.values()] == [1, 0.5, 0.5]
    road, hoofed, pet = map(dag.classes[1].index, ["road", "hoofed", "pet"])
    assert levels["medium"].confusion.nonzero().tolist() == [[road, road], [hoofed, pet]]


def test_missing_levels_leave_the_metrics(ragged):
    assert one(ragged, ["animal", "fish"], ["animal", "fish", "cat"]) == (1, 1, 1, 1, 1)
    assert one(ragged, ["animal", None, ""], CAT) == (1, 1, 1, 1, 1)
    assert hierarchical_metrics(ragged, [CAT, []], [CAT, ["rock"]])["exact_match"] == 1
    levels = level_metrics(ragged, [["rock"], ["animal", "fish"]], [["rock", "pet", "cat"], CAT])
    assert [level.accuracy for level in levels.values()] == [1, 0, None]
    assert levels["medium"].confusion.tolist() == [[0, 0], [1, 0]]


def test_a_prediction_that_stops_early_is_consistent_but_not_exact(ragged):
    assert one(ragged, CAT, ["animal", "pet"]) == pytest.approx((1, 2 / 3, 0.8, 1, 0))
    fine = level_metrics(ragged, [CAT, CAT], [CAT, ["animal", "fish"]])["fine"]
    assert (fine.accuracy, fine.precision, fine.f1) == pytest.approx((0.5, 1, 2 / 3))
    assert (fine.support.tolist(), fine.confusion.tolist()) == ([2, 0], [[1, 0], [0, 0]])


def test_a_repeated_name_is_told_by_its_parent():
    hierarchy = Hierarchy.from_rows(["top", "leaf"], [["a", "x"], ["b", "x"], ["c", "y"]])
    assert one(hierarchy, ["a", "x"], ["b", "x"]) == (0, 0, 0, 1, 0)
    assert one(hierarchy, ["a", "x"], ["a", "a/x"]) == (1, 1, 1, 1, 1)
    with pytest.raises(UsageError, match="write 'a/x' or 'b/x'"):
        one(hierarchy, ["a", "x"], ["c", "x"])


@pytest.mark.parametrize(
    ("true", "pred", "cause"),
    [
        ([CAT], [["animal", "pet", "cow"]], r"pred\[0\]: level 'fine' has no class 'cow'"),
        ([[0, 0, 10]], [CAT], r"true\[0\]: level 'fine' has no class 10"),
        ([CAT], [CAT, CAT], "true has 1 rows but pred has 2"),
        (CAT, CAT, "must be a row"),
        ([CAT], [[0.5, 1, 1]], "neither a class name nor an index"),
        ([CAT], torch.zeros(1, 3), "must be integers"),
        ([], [], "no labelled sample"),
    ],
)
def test_bad_rows_are_named(tree, true, pred, cause):
    with pytest.raises(UsageError, match=cause):
        hierarchical_metrics(tree, true, pred)


@pytest.mark.parametrize(
    ("true", "pred", "severity"),
    [
        ("animal/pet/cat", "animal/pet/cat", None),
        ("animal/pet/cat", "animal/pet/dog", 1),
        ("animal/fish", "animal/pet/dog", 2),
        ("animal/pet/cat", "rock", 3),
        ("animal/pet/cat", "animal/pet", 1),
        ("animal/pet/cat", "", 3),
        ("animal/pet", "rock", None),
    ],
)
def test_severity_is_the_height_of_the_lowest_common_ancestor(ragged, true, pred, severity):
    right = ["rock"]
    assert leaf_metrics(ragged, [true.split("/"), right], [pred.split("/"), right])["severity"] == severity


def test_severity_in_a_dag_takes_the_nearest_of_the_common_ancestors(tree, dag):
    horse, truck = [["animal", "hoofed", "horse"]], [["transport", "road", "truck"]]
    assert [leaf_metrics(h, horse, truck)["severity"] for h in (tree, dag)] == [3, 1]
