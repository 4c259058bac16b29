"""A user's rule as a layer, written as the manual says."""

import math
import pickle

import pytest
import torch
from manual import python_blocks, run
from torch.testing import assert_close

from hcapsnet_ext import ConvCapsules, RuleLayer, dynamic_routing, vote_transform


@pytest.fixture(scope="module")
def from_manual():
    return run(python_blocks("rules.md"))["InputSoftmaxCapsules"]


def test_it_computes_its_rule_without_the_masked_inputs(from_manual):
    layer, u = from_manual(5, 4, 3, 6, iterations=2), torch.randn(2, 5, 4)
    kept = torch.tensor([True, False, True, True, False])
    u[:, ~kept] = math.nan
    v, c = layer(u, kept, return_coupling=True)
    expected = dynamic_routing(u[:, kept], layer.weight[kept], 2, softmax_over="inputs", return_coupling=True)
    assert_close((v, c[:, kept]), expected)
    assert_close(layer(u, kept), v)
    assert not c[:, ~kept].any()


@pytest.mark.slow
def test_a_convolution_tells_it_where_the_padding_is(from_manual):
    ours = ConvCapsules(2, 4, 3, 6, 3, padding=1, softmax_over="inputs")
    theirs = ConvCapsules(2, 4, 3, 6, 3, padding=1, routing=from_manual)
    theirs.load_state_dict(ours.state_dict())
    capsules = torch.randn(2, 2, 3, 4, 4)
    for version in (
        theirs,
        torch.fx.symbolic_trace(theirs),
        torch.compile(theirs, backend="eager", fullgraph=True),
    ):
        assert_close(version(capsules), ours(capsules))


def test_it_imports_a_weight(from_manual):
    weight, u = torch.randn(3, 6, 4), torch.randn(2, 7, 4)
    layer = from_manual.from_weight(weight, "J E D", 2)
    assert_close(layer(u), dynamic_routing(u, weight[None], 2, softmax_over="inputs"))


class Gated(RuleLayer):
    parameter_axes = {"weight": "IJED", "prior": "IJ"}  # noqa: RUF012
    has_activations = True

    def route(self, u, input_mask, a):
        assert input_mask is None or input_mask.shape == a.shape
        shares = a[..., None] * self.prior.sigmoid()
        return vote_transform(u, self.weight, shares), shares.sum(-2), None


def test_a_rule_with_activations_and_a_parameter_of_its_own():
    conv = pickle.loads(pickle.dumps(ConvCapsules(2, 4, 3, 6, (3,), padding=1, routing=Gated)))
    assert list(conv.state_dict()) == ["routing.weight", "routing.prior"]
    v, act = conv(torch.randn(2, 2, 3, 4), torch.ones(2, 2, 3))
    assert v.shape == (2, 3, 3, 6)
    assert_close(act, torch.tensor([2.0, 3, 2]).expand(2, 3, 3))


class ReturnsOnlyOutputs(RuleLayer):
    def route(self, u, input_mask):
        return u


def test_a_mistake_is_named():
    u, a = torch.ones(2, 5, 4), torch.ones(2, 5)
    for mistake, message in (
        (lambda: RuleLayer(5, 4, 3, 6), "abstract method '?route"),
        (lambda: ReturnsOnlyOutputs(5, 4, 3, 6)(u), r"ReturnsOnlyOutputs.route must return \(v, c\)"),
        (lambda: ReturnsOnlyOutputs(5, 4, 3, 6)(u, a=a), "has_activations"),
        (lambda: Gated(5, 4, 3, 6)(u), "a must be a tensor"),
        (lambda: Gated(5, 4, 3, 6)(u, a=a, return_coupling=True), "returns no couplings"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()
