import pytest
import torch

from hcapsnet.decoding import decode_best_paths, decode_path
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.hierarchy.probabilities import class_probabilities, fit_temperature

# y has two parents, and c ends early. The leaves' products are x 0.4, y 0.2 (through a), z 0.1 and c 0.09.
ROWS = [["a", "x"], ["b", "y"], ["a", "y"], ["b", "z"], ["c"]]
HIERARCHY = Hierarchy.from_rows(["upper", "lower"], ROWS, repeated_names="shared")
SCORES = [torch.tensor([[0.5, 0.4, 0.3]]), torch.tensor([[0.8, 0.4, 0.25]])]


@pytest.mark.parametrize("temperature", [1, 0.5])
def test_a_class_has_the_sum_of_its_leaves(temperature):
    odds = torch.tensor([0.4, 0.2, 0.1, 0.09]) ** (1 / temperature)
    x, y, z, c = (odds / odds.sum()).tolist()
    upper, lower = class_probabilities(HIERARCHY, SCORES, temperature)
    assert upper[0].tolist() == pytest.approx([x + y, y + z, c])
    assert lower[0].tolist() == pytest.approx([x, y, z])


def test_the_best_paths_reach_each_leaf_once():
    ranked = decode_best_paths(HIERARCHY, SCORES, 10)
    assert [HIERARCHY.names_of(path[0].tolist()) for path in ranked] == [ROWS[n] for n in (0, 2, 3, 4)]
    assert len(decode_best_paths(HIERARCHY, SCORES, 2)) == 2


@pytest.mark.parametrize("temperature", [0.2, 2])
def test_the_temperature_that_drew_the_labels_is_found(ragged, temperature):
    generator = torch.Generator().manual_seed(0)
    scores = [torch.rand(8000, size, generator=generator) for size in ragged.sizes]
    coarse, medium, fine = class_probabilities(ragged, scores, temperature)
    leaves = torch.cat([fine, medium[:, 1:], coarse[:, 1:]], dim=1)
    labels = torch.tensor(ragged.paths)[torch.multinomial(leaves, 1, generator=generator)[:, 0]]
    assert fit_temperature(ragged, scores, labels) == pytest.approx(temperature, rel=0.06)


def test_a_few_images_without_a_mistake_leave_some_doubt():
    flat = Hierarchy.from_rows(["class"], [["a"], ["b"]])
    scores = [torch.tensor([[0.9, 0.1]] * 8)]
    temperature = fit_temperature(flat, scores, decode_path(flat, scores))
    assert class_probabilities(flat, scores, temperature)[0][0].tolist() == pytest.approx(
        [0.95, 0.05], rel=1e-4
    )


def test_labels_that_stop_above_the_leaves_calibrate_nothing():
    assert fit_temperature(HIERARCHY, SCORES, torch.tensor([[0, -1]])) is None
