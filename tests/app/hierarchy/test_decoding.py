import math

import pytest
import torch

from hcapsnet import hierarchical_metrics
from hcapsnet.decoding import chosen_scores, decode_argmax, decode_path, stop_when_unsure


def one_sample(*levels):
    return [torch.tensor([level]) for level in levels]


def test_the_path_is_the_best_of_all_listed_ones(dag):
    generator = torch.Generator().manual_seed(0)
    scores = [torch.rand(100, size, generator=generator) for size in dag.sizes]
    decoded = decode_path(dag, scores)
    for sample, row in enumerate(decoded.tolist()):
        products = {p: math.prod(scores[n][sample, i].item() for n, i in enumerate(p)) for p in dag.paths}
        assert tuple(row) == max(products, key=products.get)
    assert hierarchical_metrics(dag, decoded, decoded)["consistency"] == 1
    assert hierarchical_metrics(dag, decoded, decode_argmax(scores))["consistency"] < 0.5


@pytest.mark.parametrize(
    ("coarse", "medium", "fine", "expected"),
    [
        ([0.6, 0.5], [0.6, 0.5], [0.6, 0.1], [0, 0, 0]),  # a plain product would pick the shortest path
        ([0.9, 0.1], [0.5, 0.49], [0.5, 0.1], [0, 0, 0]),  # a mean would pick fish, for its parent's score
        ([0.9, 0.1], [0.2, 0.8], [1.0, 0.0], [0, 1, -1]),  # a sum would pick the longest
        ([0.1, 0.9], [0.9, 0.1], [0.9, 0.1], [1, -1, -1]),
        ([0.0, 0.0], [0.9, 0.0], [0.0, 0.9], [0, 0, 1]),
    ],
)
def test_a_paths_length_neither_helps_nor_harms(ragged, coarse, medium, fine, expected):
    assert decode_path(ragged, one_sample(coarse, medium, fine)).tolist() == [expected]


@pytest.mark.parametrize(
    ("min_score", "expected"), [(0.2, [0, 0, 1]), (0.5, [0, 0, -1]), (0.7, [0, 0, -1]), (0.9, [-1, -1, -1])]
)
def test_stopping_at_the_deepest_confident_level(ragged, min_score, expected):
    scores = one_sample([0.6, 0.1], [0.8, 0.1], [0.2, 0.3])
    assert stop_when_unsure(scores, decode_path(ragged, scores), min_score).tolist() == [expected]


def test_scores_of_the_chosen_classes():
    scores = one_sample([0.5, 0.1], [0.1, 0.75], [0.2, 0.3])
    chosen = chosen_scores(scores, torch.tensor([[0, 1, -1]]))
    torch.testing.assert_close(chosen, torch.tensor([[0.5, 0.75, math.nan]]), equal_nan=True)


def test_scores_must_fit_the_hierarchy(ragged):
    with pytest.raises(ValueError, match=r"the hierarchy has \(2, 2, 2\)"):
        decode_path(ragged, one_sample([0.5, 0.5], [0.5, 0.5], [0.1, 0.2, 0.3]))
