"""Routing by cosine, as in SegCaps, and layers that only look like it."""

import copy

import pytest
import torch
from plain_layers import assert_same
from torch import nn
from torch.nn import functional as F

from hcapsnet_ext import RoutingCapsules, accelerate

pytestmark = pytest.mark.slow


def route(votes, bias, twist):
    """From votes [B, I, J, E, *positions] to capsules [B, J, E, *positions]."""
    logits = torch.zeros_like(votes[:, :, :, :1])
    for _ in range(3):
        s = (logits.softmax(2) * votes).sum(1) + bias
        length = s.norm(dim=2, keepdim=True)
        v = s * length / (1 + length**2)
        compared = {"output": v, "detach": s.detach(), "no bias": s - bias}.get(twist, s)
        cosines = F.cosine_similarity(compared[:, None], votes, 3, 1e-7 if twist == "epsilon" else 1e-8)
        logits = logits + cosines[:, :, :, None]
    return v


class Convolved(nn.Module):
    def __init__(self, dims):
        super().__init__()
        self.conv = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dims - 1](2, 7 * 3 * 5, 1)
        self.bias = nn.Parameter(torch.full((3, 5) + (1,) * dims, 0.1))

    def forward(self, x):
        return route(self.conv(x).unflatten(1, (7, 3, 5)), self.bias, "")


class Dense(nn.Module):
    def __init__(self, twist=""):
        super().__init__()
        self.twist = twist
        self.weight, self.bias = nn.Parameter(torch.randn(7, 3, 5, 4)), nn.Parameter(torch.randn(3, 5))

    def forward(self, x):
        return route(torch.einsum("ijed,bid->bije", self.weight, x), self.bias, self.twist)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_a_function_of_convolved_votes_is_replaced(dims):
    model = Convolved(dims)
    old = copy.deepcopy(model)
    assert (
        'similarity="cosine"'
        in accelerate(model, torch.randn(2, 2, *(4, 2, 6)[:dims])).replaced["route"].call
    )
    for batch, positions in ((1, (4, 2, 6)), (3, (2, 5, 3))):
        assert_same(old, model, torch.randn(batch, 2, *positions[:dims]))


def test_the_reported_call_builds_the_same_layer_also_for_an_input_of_zeros():
    layer, x = Dense(), torch.randn(3, 7, 4)
    old = copy.deepcopy(layer)
    port = eval(accelerate(layer, x).replaced[""].call, {"RoutingCapsules": RoutingCapsules, "layer": old})
    x[:, 2] = 0
    assert_same(old, layer, x)
    torch.testing.assert_close(port(x), old(x))


@pytest.mark.parametrize("twist", ["output", "epsilon", "detach"])
def test_a_look_alike_is_left(twist):
    report = accelerate(Dense(twist), torch.randn(3, 7, 4))
    assert not report.replaced and report.left


def test_a_cosine_that_ignores_the_bias_is_matched_as_a_last_bias():
    layer = Dense("no bias")
    old = copy.deepcopy(layer)
    assert "last bias" in accelerate(layer, torch.randn(3, 7, 4)).replaced[""].call
    assert_same(old, layer, torch.randn(5, 7, 4))


class ScalesItsEdge(nn.Module):
    """Looks like routing on a small map, on which the search runs."""

    def forward(self, votes):
        return route(torch.cat([votes[..., :9], 2 * votes[..., 9:]], -1), 0, "")


def test_what_shows_only_on_a_larger_map_is_not_missed():
    layer, votes = ScalesItsEdge(), torch.randn(2, 7, 3, 5, 12)
    report = accelerate(layer, votes)
    assert "" not in report.replaced
    assert_same(ScalesItsEdge(), layer, votes)
