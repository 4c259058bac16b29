"""Layers pickled, and programs exported, by 7fd2d0f and 1feabb8 under torch 2.14. Never regenerate them."""

from pathlib import Path

import pytest
import torch
from small_models import assert_same, step

STORED = Path(__file__).with_name("stored-at-7fd2d0f")
ANSWERS = torch.load(STORED / "answers.pt")
each_model = pytest.mark.parametrize("name", ["stack", "shared", "conv"])
loads_programs = pytest.mark.skipif(
    torch.__version__ < "2.14", reason="torch reads no later torch's programs"
)


def layers():
    return torch.load(STORED / "layers.pt", weights_only=False)


def assert_gives(answer, model, parameters):
    def outputs(*inputs):
        results = model(*inputs)
        return results if isinstance(results, tuple) else (results,)

    assert_same(step(outputs, answer.get("inputs") or [answer["input"]], parameters), answer["results"])


@each_model
def test_a_pickled_layer(launches, name):
    model = layers()[name]
    assert_gives(ANSWERS[name], model, model.parameters())
    assert "Capsules(" in repr(model) and "backward" in launches


def test_a_pickled_loss():
    loss = layers()["loss"]
    assert_same(loss(*ANSWERS["loss"]["input"]), ANSWERS["loss"]["results"])
    assert "m_plus=0.8" in repr(loss)


@loads_programs
@each_model
def test_an_exported_program(launches, name):
    model = torch.export.load(STORED / f"{name}.pt2").module()
    parameters = [model.get_parameter(key) for key, _ in layers()[name].named_parameters()]
    assert_gives(ANSWERS[name], model, parameters)
    assert "backward" in launches


@loads_programs
def test_an_exported_backward_pass():
    graph = torch.export.load(STORED / "joint.pt2").graph_module
    _, *gradients = graph(*layers()["stack"].parameters(), ANSWERS["stack"]["input"])
    assert_same(gradients, ANSWERS["stack"]["results"][2:])


LATER = STORED.with_name("stored-at-1feabb8")
LATER_ANSWERS = torch.load(LATER / "answers.pt")


def later_layer(name):
    return torch.load(LATER / "layers.pt", weights_only=False)[name]


@pytest.mark.parametrize("name", LATER_ANSWERS)
def test_a_pickle_of_each_kind_of_layer(name):
    layer = later_layer(name)
    assert_gives(LATER_ANSWERS[name], layer, layer.parameters())
    assert type(layer).__name__ in repr(layer)


@pytest.mark.slow
@loads_programs
@pytest.mark.parametrize("name", LATER_ANSWERS)
def test_a_program_of_each_kind_of_layer(name):
    model = torch.export.load(LATER / f"{name}.pt2").module()
    parameters = [model.get_parameter(key) for key, _ in later_layer(name).named_parameters()]
    assert_gives(LATER_ANSWERS[name], model, parameters)


@loads_programs
@pytest.mark.parametrize("name", ["routing", "attention", "conv-em"])
def test_a_program_with_each_backward_operator(name):
    graph = torch.export.load(LATER / f"{name}-joint.pt2").graph_module
    parameters, answer = list(later_layer(name).parameters()), LATER_ANSWERS[name]
    _, *gradients = graph(*parameters, *answer["inputs"])
    assert_same(gradients, answer["results"][-len(parameters) :])
