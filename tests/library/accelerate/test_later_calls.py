"""Layers that equal the paper's on the example, and differ later. Each must be left, or go on matching."""

import functools
import math
from types import SimpleNamespace

import pytest
import torch
from plain_layers import Plain, assert_same, variant
from torch.nn import functional as F

from hcapsnet_ext import SlowPathWarning, accelerate

SHARED = {"weight": "jed"}


def zero_the_tail(self, x):
    votes = Plain.votes(self, x).clone()
    votes[:, 20:] = 0
    return votes


def mean_of_some(self, b, votes, v):
    return b + (votes * v[:, None]).sum(-1)[:16].mean(0)


def mean_in_chunks(self, x):
    return torch.cat([Plain.forward(self, part) for part in x.split(16)])


SIZE_LIMITS = {
    "long sequences are cut": {"votes": lambda self, x: Plain.votes(self, x[:, :20])},
    "only the latest inputs count": {"votes": lambda self, x: Plain.votes(self, x[:, -500:])},
    "late votes are zeroed": {"votes": zero_the_tail},
    "the mean agreement of a few samples": {"update": mean_of_some},
    "the mean agreement of each chunk": {"update": mean_of_some, "forward": mean_in_chunks},
    "a temperature for long sequences": {
        "couple": lambda self, b: (b / max(1, math.log10(b.shape[1]))).softmax(2),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SIZE_LIMITS)
def test_a_layer_that_treats_large_sizes_differently_still_does(name):
    old, layer = (variant(options=SHARED, **SIZE_LIMITS[name]) for _ in range(2))
    assert accelerate(layer, torch.randn(3, 7, 4)).replaced
    assert_same(old, layer, torch.randn(3, 7, 4))
    with pytest.warns(SlowPathWarning, match="shape that was not checked"):
        assert_same(old, layer, torch.randn(20, 600, 4))


def with_dropout_in_a_lambda():
    layer = Plain().eval()
    layer.couple = lambda b: F.dropout(b.softmax(2), 0.5, layer.training)
    return layer, layer.train


def with_a_schedule_in_a_closure():
    schedule = {"steps": 3}
    return variant(count=lambda self: schedule["steps"]), lambda: schedule.update(steps=1)


def with_a_schedule_in_a_list():
    layer = variant(count=lambda self: self.stages[0].steps)
    layer.stages = [SimpleNamespace(steps=3)]
    return layer, lambda: setattr(layer.stages[0], "steps", 1)


class Tempered:
    def __init__(self):
        self.temperature = 1.0

    def __call__(self, logits):
        return (logits / self.temperature).softmax(2)


def with_a_callable_object():
    layer = Plain()
    layer.couple = Tempered()
    return layer, lambda: setattr(layer.couple, "temperature", 3.0)


def with_a_partial():
    layer = Plain()
    layer.couple = functools.partial(torch.softmax, dim=2)
    return layer, lambda: layer.couple.keywords.update(dim=1)


def with_an_idle_dropout():
    layer = variant(couple=lambda self, b: self.dropout(b.softmax(2)))
    layer.dropout = torch.nn.Dropout(0.0)
    return layer, lambda: setattr(layer.dropout, "p", 0.1)


def with_a_warm_up():
    layer = variant(couple=lambda self, b: (b if self.epoch < 10 else 2 * b).softmax(2))
    layer.epoch = 0
    return layer, lambda: setattr(layer, "epoch", 10)


def results(forward, layer, x):
    torch.manual_seed(1)
    return forward(layer, x)


@pytest.mark.parametrize(
    "build",
    [with_a_schedule_in_a_list, with_a_callable_object, with_a_partial, with_an_idle_dropout, with_a_warm_up],
)
def test_a_later_change_is_noticed(build):
    (layer, change), x = build(), 10 * torch.randn(3, 7, 4)
    assert accelerate(layer, x).replaced
    torch.testing.assert_close(layer(x), Plain.forward(layer, x))
    change()
    with pytest.warns(SlowPathWarning, match="has changed"):
        torch.testing.assert_close(results(type(layer).forward, layer, x), results(Plain.forward, layer, x))


@pytest.mark.parametrize("build", [with_dropout_in_a_lambda, with_a_schedule_in_a_closure])
def test_a_layer_whose_changes_could_not_be_noticed_is_left(build):
    assert "an enclosing function" in accelerate(build()[0], torch.randn(3, 7, 4)).left[""]


def squash_with_the_dtypes_epsilon(self, s):
    q = (s**2).sum(-1, keepdim=True)
    return q / (1 + q) * s / (q + torch.finfo(s.dtype).eps).sqrt()


@pytest.mark.parametrize(
    ("steps", "dtype", "said"),
    [
        ({"squash": squash_with_the_dtypes_epsilon}, torch.float32, "depends on the dtype"),
        ({"finish": lambda self, v, c: v.double()}, torch.float32, "converts"),
        ({"votes": lambda self, x: Plain.votes(self, x.float())}, torch.float64, "converts"),
    ],
)
def test_what_float64_hides_is_found(steps, dtype, said):
    assert said in accelerate(variant(**steps), torch.randn(3, 7, 4, dtype=dtype)).left[""]


def test_a_layer_that_rejects_random_inputs_is_left():
    def votes(self, x):
        if not x.is_contiguous():
            return Plain.votes(self, x)
        raise KeyError("no such input")

    layer = variant(votes=votes)
    assert "no such input" in accelerate(layer, torch.randn(3, 4, 7).mT).left[""]
