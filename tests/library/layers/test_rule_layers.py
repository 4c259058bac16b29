"""The layers of the other rules, alone and in windows."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hcapsnet_ext import (
    AttentionCapsules,
    ConvCapsules,
    InvertedCapsules,
    KMeansCapsules,
    SelfRoutingCapsules,
    attention_routing,
    inverted_routing,
    kmeans_routing,
    self_routing,
)

RULES = {
    "attention": (AttentionCapsules, attention_routing, {}),
    "self": (SelfRoutingCapsules, self_routing, {}),
    "kmeans": (KMeansCapsules, kmeans_routing, {"iterations": 2, "similarity": "cosine", "squash": False}),
    "inverted": (InvertedCapsules, inverted_routing, {"iterations": 3, "matrix_pose": True}),
}
every_rule = pytest.mark.parametrize(("kind", "rule", "options"), RULES.values(), ids=RULES)


def randomised(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer.double()


def inputs_of(kind, *shape):
    u = torch.randn(*shape, dtype=torch.float64)
    return (u, torch.rand_like(u[..., 0])) if kind.has_activations else (u,)


def route_only(kept, layer, rule, options, inputs):
    """The function on the kept inputs, with the parameters that belong to them."""
    parameters = {name: x[kept] if x.dim() > 1 else x for name, x in layer.named_parameters()}
    return rule(*inputs, **parameters, **options, return_coupling=True, backend="reference")


@every_rule
def test_a_masked_input_has_no_effect(kind, rule, options):
    layer, mask = randomised(kind(5, 4, 3, 4, **options)), torch.tensor([True, False, True, True, False])
    inputs = inputs_of(kind, 2, 5, 4)
    for x in inputs:
        x[:, ~mask] = math.nan
    *got, coupling = layer(*inputs, mask, return_coupling=True)
    want = route_only(mask, layer, rule, options, [x[:, mask] for x in inputs])
    assert_close((*got, coupling[:, mask]), want)
    assert not coupling[:, ~mask].any()
    assert_close(*(torch.autograd.grad(x[0].sin().sum(), list(layer.parameters())) for x in (got, want)))


@every_rule
def test_couplings_come_on_request(kind, rule, options):
    layer, inputs = randomised(kind(5, 4, 3, 4, **options, return_coupling=True)), inputs_of(kind, 2, 5, 4)
    *results, coupling = layer(*inputs)
    assert coupling.shape == (2, 5, 3)
    assert_close(
        layer(*inputs, return_coupling=False), tuple(results) if kind.has_activations else results[0]
    )


@every_rule
def test_conv_routes_each_window_without_its_padding(kind, rule, options):
    conv = randomised(ConvCapsules(2, 4, 3, 4, 3, stride=2, padding=1, routing=kind, **options))
    maps = inputs_of(kind, 2, 2, 4, 3, 4)
    *got, coupling = conv(*maps, return_coupling=True)
    assert_close(conv(*maps), tuple(got) if kind.has_activations else got[0])
    assert all(x.is_contiguous() for x in got)
    for y, x in itertools.product(range(2), range(2)):
        taps = list(itertools.product(range(2 * y - 1, 2 * y + 2), range(2 * x - 1, 2 * x + 2)))
        inside = [(row, column) for row, column in taps if 0 <= row < 4 and 0 <= column < 3]
        kept = torch.tensor([tap in inside for tap in taps]).repeat_interleave(2)
        inputs = [torch.cat([one[:, :, row, column] for row, column in inside], 1) for one in maps]
        want = route_only(kept, conv.routing, rule, options, inputs)
        assert_close((*(one[:, :, y, x] for one in got), coupling[:, y, x, kept]), want)
        assert not coupling[:, y, x, ~kept].any()


def test_conv_takes_a_built_class_layer():
    classes = SelfRoutingCapsules(18, 4, 5, None)
    conv = ConvCapsules(2, 4, 5, None, 3, routing=classes)
    v, act = conv(torch.randn(2, 2, 3, 3, 4), torch.rand(2, 2, 3, 3))
    assert conv.routing is classes and list(conv.state_dict()) == ["routing.route_weight", "routing.bias"]
    assert v is None
    assert_close(act, torch.full((2, 5, 1, 1), 0.2))


def test_shared_weights_take_any_number_of_inputs():
    layer = KMeansCapsules(None, 4, 3, 2, share_weights="inputs")
    assert layer(torch.randn(2, 9, 4)).shape == layer(torch.randn(2, 1, 4)).shape == (2, 3, 2)
    assert repr(layer).endswith(
        "(None, 4, 3, 2, iterations=3, similarity='dot', squash=True, share_weights='inputs')"
    )


def test_inverted_capsules_go_on_from_a_start():
    layer, u = InvertedCapsules(5, 4, 3, 4, iterations=1), torch.randn(2, 5, 4)
    assert_close(
        layer(u, start=layer(u)), inverted_routing(u, layer.weight, torch.ones(4), torch.zeros(4), 2)
    )


@pytest.mark.parametrize(
    "sizes", [(16, 8, 10, 16), (288, 16, 32, 16), (1152, 8, 10, 16), (4, 4, 1, 8)], ids=str
)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (AttentionCapsules, {}),
        (SelfRoutingCapsules, {}),
        *((KMeansCapsules, {"similarity": name}) for name in ("dot", "cosine", "pearson", "tanimoto")),
    ],
)
def test_initial_lengths_neither_vanish_nor_saturate(kind, options, sizes):
    u, *activations = inputs_of(kind, 4, *sizes[:2])
    with torch.no_grad():
        v, *_, coupling = kind(*sizes, **options).double()(
            0.6 * nn.functional.normalize(u, dim=-1), *activations, return_coupling=True
        )
    # Self-routing has no squash, and starts with a gain of 2. The others have the bounds of dynamic routing.
    shortest, longest = (0.8, 1.8) if kind is SelfRoutingCapsules else (0.2, 0.85)
    assert shortest < v.norm(dim=-1).mean() < longest
    assert sizes[2] == 1 or coupling.amax(-1).mean() < 0.6


@every_rule
def test_a_stack_learns_from_its_initialisation(kind, rule, options):
    layers = nn.ModuleList([kind(12, 4, 8, 4, **options), kind(8, 4, 3, 4, **options)])
    head, prototypes = nn.Linear(12, 3, bias=False).requires_grad_(False), torch.randn(3, 12, 4)

    def scores(labels):
        u = 0.3 * prototypes[labels] + 0.1 * torch.randn(len(labels), 12, 4)
        state = (u, torch.ones(len(labels), 12)) if kind.has_activations else (u,)
        for layer in layers:
            state = layer(*state, return_coupling=True)[:-1]
        return head(state[0].flatten(1))

    optimiser, labels = torch.optim.Adam(layers.parameters(), 2e-2), torch.arange(24) % 3
    for _ in range(40):
        optimiser.zero_grad()
        nn.functional.cross_entropy(scores(labels), labels).backward()
        optimiser.step()
    assert (scores(labels).argmax(-1) == labels).float().mean() > 0.9
