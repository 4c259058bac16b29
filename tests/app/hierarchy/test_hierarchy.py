import json

import pytest
import torch

from hcapsnet.errors import UsageError
from hcapsnet.hierarchy import Hierarchy


def marked(hierarchy, row):
    targets = hierarchy.targets(torch.tensor([row]))
    return [
        {name for name, flag in zip(names, level[0], strict=True) if flag == 1}
        for names, level in zip(hierarchy.classes, targets, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "sizes", "paths"),
    [
        ("fashion-mnist", (2, 6, 10), 10),
        ("mnist", (10,), 10),
        ("cifar10", (2, 7, 10), 10),
        ("cifar10-dag", (2, 7, 10), 12),
        ("cifar100", (8, 20, 100), 100),
    ],
)
def test_built_in_sizes(built_in_file, name, sizes, paths):
    hierarchy = Hierarchy.from_csv(built_in_file(name), repeated_names="shared", header_line=1)
    assert (hierarchy.sizes, len(hierarchy.paths)) == (sizes, paths)


def test_a_name_under_two_parents_needs_the_option(built_in_file):
    with pytest.raises(UsageError) as refusal:
        Hierarchy.from_csv(built_in_file("cifar10-dag"))
    message = str(refusal.value)
    assert "'bird' is under 'birds' (line 4) and 'pet' (line 5)" in message
    assert "'horse' is under 'hoofed' (line 10) and 'road' (line 11)" in message
    assert "--repeated-names shared" in message and "--repeated-names distinct" in message
    with pytest.raises(UsageError, match="must be shared or distinct, not 'yes'"):
        Hierarchy.from_csv(built_in_file("cifar10-dag"), repeated_names="yes")


def test_distinct_classes_are_named_by_their_parents(write):
    path = write("top,middle,leaf\nanimal,other,x\nplant,other,x\nplant,tree,oak\n")
    hierarchy = Hierarchy.from_csv(path, repeated_names="distinct")
    assert hierarchy.classes[1:] == (
        ("animal/other", "plant/other", "tree"),
        ("animal/other/x", "plant/other/x", "oak"),
    )
    assert hierarchy.paths == ((0, 0, 0), (1, 1, 1), (1, 2, 2))


def test_a_qualified_name_never_collides_with_a_real_one():
    hierarchy = Hierarchy.from_rows(["top", "leaf"], [["a", "x"], ["b", "x"], ["c", "a/x"]])
    assert len(set(hierarchy.classes[1])) == 3
    assert hierarchy.find(1, "a/x") == [2]


def test_dag_targets_follow_every_path(dag):
    horse = dag.lineage(2, dag.classes[2].index("horse"))
    assert marked(dag, horse) == [{"animal", "transport"}, {"hoofed", "road"}, {"horse"}]
    assert dag.parents(2).sum(dim=1).tolist() == [1, 1, 2, 1, 1, 1, 1, 2, 1, 1]


def test_ragged_branches_and_partial_labels(ragged):
    assert ragged.paths == ((0, 0, 0), (0, 0, 1), (0, 1, -1), (1, -1, -1))
    assert marked(ragged, [0, 1, -1]) == [{"animal"}, {"fish"}, set()]
    assert marked(ragged, [-1, -1, 1]) == [{"animal"}, {"pet"}, {"dog"}]
    assert marked(ragged, [-1, -1, -1]) == [set(), set(), set()]
    assert ragged.parents(1).tolist() == [[True, False], [True, False]]
    assert [level.shape for level in ragged.targets(torch.empty(0, 3, dtype=torch.int64))] == [(0, 2)] * 3


def test_rows_that_stop_at_a_group_are_not_leaves():
    rows = [["a"], ["a", "x"], ["a", "x", "1"], ["a", "x", "1"], ["b", "x"]]
    hierarchy = Hierarchy.from_rows(["top", "middle", "leaf"], rows, repeated_names="shared")
    assert hierarchy.name_rows() == [("a", "x", "1"), ("b", "x", "1")]


def test_any_depth():
    hierarchy = Hierarchy.from_rows([f"rank{n}" for n in range(12)], [["a"] * 12, ["a"] * 11 + ["b"]])
    assert hierarchy.sizes == (1,) * 11 + (2,)
    assert marked(hierarchy, [-1] * 11 + [1]) == [{"a"}] * 11 + [{"b"}]


def test_json_round_trip(dag, ragged):
    distinct = Hierarchy.from_rows(["top", "leaf"], [["a", "x"], ["b", "x"]])
    for hierarchy in (dag, ragged, distinct):
        copy = Hierarchy.from_dict(json.loads(json.dumps(hierarchy.to_dict())))
        assert (copy, copy.classes, copy.paths) == (hierarchy, hierarchy.classes, hierarchy.paths)
    assert dag != ragged
