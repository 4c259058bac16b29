import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hcapsnet_ext import MarginLoss, RoutingCapsules, dynamic_routing, squash


def capsules(batch, count, dim, length):
    return length * nn.functional.normalize(torch.randn(batch, count, dim), dim=-1)


def test_every_option_reaches_the_function():
    options = dict(
        mask_after_softmax=True, softmax_over="inputs", detach=True, leaky=True, activation="exponential",
        eps=0.1, return_coupling=True,
    )  # fmt: skip
    layer = RoutingCapsules(5, 3, 4, 2, 2, bias=True, learn_logits=True, dtype=torch.float64, **options)
    nn.init.normal_(layer.bias), nn.init.normal_(layer.logits)
    u, logits = torch.randn(6, 5, 3).double().requires_grad_(), torch.randn(6, 1, 4).double()
    masks = {"input_mask": torch.rand(6, 5) > 0.3, "output_mask": torch.rand(6, 4) > 0.3}
    for changed in ({}, {"activation": "squash", "squash_k": 0.5}):
        vars(layer).update(changed)
        got = layer(u, logits=logits, **masks)
        want = dynamic_routing(
            u, layer.weight, 2, bias=layer.bias, logits=logits + layer.logits, **masks, **options | changed
        )
        assert_close(got, want)
        assert_close(torch.autograd.grad(got[0].sum(), u), torch.autograd.grad(want[0].sum(), u))


def test_parameters_and_repr():
    plain = RoutingCapsules(5, 3, 4, 2)
    assert {name: value.shape for name, value in plain.state_dict().items()} == {"weight": (5, 4, 2, 3)}
    assert repr(plain) == "RoutingCapsules(5, 3, 4, 2, iterations=3)"
    assert repr(RoutingCapsules(5, 3, 4, 2, bias=True, eps=0)).endswith("=3, bias=True, eps=0.0)")
    assert RoutingCapsules(500, 8, 4, 16, init_std=0.3).weight.std().item() == pytest.approx(0.3, rel=0.02)


@pytest.mark.parametrize(("sharing", "matrices"), [("inputs", (1, 4)), ("outputs", (5, 1)), ("both", (1, 1))])
def test_shared_weights_give_distinct_outputs(sharing, matrices):
    layer = RoutingCapsules(5, 3, 4, 2, share_weights=sharing, learn_logits=True)
    v = layer(torch.randn(1, 5, 3))
    assert layer.weight.shape == (*matrices, 2, 3) and v.shape == (1, 4, 2)
    assert torch.pdist(v[0]).min() > 1e-3


def test_counts_left_open_follow_each_call():
    layer = RoutingCapsules(None, 3, None, 2, share_weights="both")
    assert layer(torch.randn(2, 7, 3), logits=torch.randn(7, 5)).shape == (2, 5, 2)
    assert layer(torch.randn(2, 1, 3), logits=torch.randn(2, 1, 3)).shape == (2, 3, 2)


def test_logits_without_an_output_axis_keep_the_layers_count():
    layer = RoutingCapsules(5, 3, 4, 2, share_weights="outputs")
    assert layer(torch.randn(2, 5, 3), logits=torch.randn(5, 1)).shape == (2, 4, 2)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 8, 1, 16), {}),
        ((8, 8, 10, 16), {}),
        ((1152, 8, 10, 16), {}),
        ((20000, 4, 2, 8), {}),
        ((256, 8, 100, 16), {}),
        ((64, 8, 10, 16), {"iterations": 1}),
        ((64, 8, 10, 16), {"iterations": 8}),
        ((500, 8, 10, 16), {"softmax_over": "inputs"}),
        ((500, 8, 10, 16), {"coupling": torch.sigmoid}),
        ((500, 8, 10, 16), {"activation": "exponential"}),
        ((500, 8, 1, 16), {"leaky": True, "squash_k": 0.25}),
    ],
)
def test_initial_lengths_neither_vanish_nor_saturate(sizes, options):
    with torch.no_grad():
        v = RoutingCapsules(*sizes, **options)(capsules(8, *sizes[:2], length=0.6))
    assert 0.2 < v.norm(dim=-1).mean() < 0.85


@pytest.mark.parametrize("declared", [None, 300])
def test_shared_weights_do_not_saturate_on_inputs_with_a_common_part(declared):
    u = capsules(8, 300, 8, length=0.6) + capsules(8, 1, 8, length=0.2)
    with torch.no_grad():
        v = RoutingCapsules(declared, 8, 10, 16, share_weights="inputs")(u)
    assert 0.2 < v.norm(dim=-1).mean() < 0.85


def test_a_coupling_function_that_cannot_be_tried_needs_init_std():
    options = {"coupling": lambda logits: logits.softmax(4)}
    with pytest.raises(ValueError, match="Give init_std"):
        RoutingCapsules(5, 3, 4, 2, **options)
    assert RoutingCapsules(5, 3, 4, 2, init_std=0.1, **options)(torch.ones(1, 2, 2, 5, 3)).isfinite().all()


def stack(counts, dim, **options):
    return nn.Sequential(*(RoutingCapsules(i, dim, j, dim, **options) for i, j in itertools.pairwise(counts)))


@pytest.mark.parametrize(
    ("counts", "options"),
    [
        ((1152, 64, 10), {}),
        ((512, 128, 32, 8), {}),
        ((32,) * 9, {"iterations": 1}),
        ((16,) * 9, {"squash_k": 0.05}),
    ],
    ids=str,
)
@pytest.mark.parametrize("length", [0.6, 0.95])
def test_initial_lengths_hold_through_a_stack(counts, options, length):
    with torch.no_grad():
        v = stack(counts, 16, **options)(capsules(4, counts[0], 16, length))
    assert 0.2 < v.norm(dim=-1).mean() < 0.95


@pytest.mark.parametrize(
    ("counts", "steps"), [((1, 4), 150), ((8, 10), 200), ((2000, 4), 20), ((32, 32, 32, 10), 150)], ids=str
)
def test_default_initialisation_learns(counts, steps):
    model, prototypes = stack(counts, 8), torch.randn(counts[-1], counts[0], 8)

    def batch(size):
        labels = torch.randint(counts[-1], (size,))
        return squash(0.5 * prototypes[labels] + 0.1 * torch.randn(size, counts[0], 8)), labels

    optimiser = torch.optim.Adam(model.parameters(), 1e-3 if counts[0] > 1000 else 5e-3)
    for _ in range(steps):
        u, labels = batch(16)
        optimiser.zero_grad()
        MarginLoss()(model(u), labels).backward()
        optimiser.step()
    u, labels = batch(100)
    assert (model(u).norm(dim=-1).argmax(-1) == labels).float().mean() > 0.8


@pytest.mark.parametrize("order", ["".join(order) for order in itertools.permutations("IJED")])
def test_from_weight_reads_any_axis_order_merged_or_not(order):
    weight = torch.randn(5, 4, 2, 3, dtype=torch.float64)
    stored = torch.einsum(f"IJED->{order}", weight)
    merged = f"{order[0]} ({order[1]} {order[2]}) 1 {order[3]}"
    for layer in (
        RoutingCapsules.from_weight(stored, " ".join(order)),
        RoutingCapsules.from_weight(stored.flatten(1, 2).unsqueeze(2), merged, **{order[1]: stored.shape[1]}),
    ):
        assert_close(layer.weight, weight, rtol=0, atol=0)
        assert layer.weight.is_contiguous() and layer.weight.requires_grad
        assert layer.weight.data_ptr() != weight.data_ptr()


@pytest.mark.parametrize(
    ("shape", "layout", "sizes", "expected"),
    [
        ((2, 3), "E D", {}, (None, None, "both")),
        ((2, 3), "E,D", {"in_capsules": 5, "out_capsules": 4}, (5, 4, "both")),
        ((8, 3), "(J E) D", {"out_dim": 2}, (None, 4, "inputs")),
        ((1, 4, 2, 3), "I J E D", {"I": 5}, (5, 4, "inputs")),
        ((5, 1, 2, 3), "I J E D", {}, (5, 1, None)),
        ((5, 2, 3), "I E D", {"logits": torch.zeros(5, 4)}, (5, 4, "outputs")),
    ],
)
def test_from_weight_shares_absent_axes(shape, layout, sizes, expected):
    layer = RoutingCapsules.from_weight(torch.randn(shape), layout, **sizes)
    assert (layer.in_capsules, layer.out_capsules, layer.share_weights) == expected


def test_convert_state_dict_leaves_its_argument_alone():
    layer, old = RoutingCapsules(5, 3, 4, 2), {"weight": torch.randn(4, 5, 2, 3)}
    layer.load_state_dict(layer.convert_state_dict(old, "", "J I E D", weight="weight"))
    assert torch.equal(layer.weight.transpose(0, 1), old["weight"])
