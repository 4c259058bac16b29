"""`compare` passes a right port, and fails wrong ones that small weights would hide."""

import copy

import pytest
import torch
from manual import run_guide
from plain_layers import Net, Plain, variant
from torch import nn

from hcapsnet_ext import RoutingCapsules, compare


def example():
    return torch.randn(4, 7, 4)


def port(old, iterations=3, **options):
    return RoutingCapsules.from_weight(old.weight, " ".join(old.axes[0]), iterations, eps=0, **options)


def test_a_right_port_passes_and_nothing_changes():
    old = Net(Plain("jide"))
    new = copy.deepcopy(old)
    new.capsules = port(old.capsules).requires_grad_(False)
    x = torch.randn(4, 6)
    before = copy.deepcopy((old.state_dict(), new.state_dict(), torch.get_rng_state()))
    assert compare(old, new, x) < 1e-7
    torch.testing.assert_close(
        (old.state_dict(), new.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("steps", "options", "said"),
    [
        ({}, {"iterations": 1}, "the output differs by"),
        ({}, {"detach": True}, "the gradient of"),
        ({"count": lambda self: 3 if self.training else 2}, {}, "in evaluation"),
        ({"couple": lambda self, b: b.clamp(max=10).softmax(2)}, {}, "parameters of deviation"),
        ({"finish": lambda self, v, c: v.squeeze()}, {}, "shapes.*a batch of 1"),
        ({}, {"batch_mean": True}, "differs"),
    ],
)
def test_a_wrong_port_fails_although_its_weights_are_small(steps, options, said):
    old = variant(**steps)
    old.weight.data.mul_(1e-2)
    with pytest.raises(AssertionError, match=said):
        compare(old, port(old, **options), example())


def test_a_transposed_square_weight_fails():
    old = Plain(e=4)
    with pytest.raises(AssertionError, match="the output differs"):
        compare(old, RoutingCapsules.from_weight(old.weight, "I J D E", eps=0), example())


def test_the_gradient_of_logits_that_are_all_zero_is_compared():
    old = variant(
        tensors={"b": (3, 7)},
        start=lambda self, votes: self.b.T[None],
        update=lambda self, b, votes, v: b + (votes * v[:, None]).sum(-1).detach(),
    )
    assert compare(old, port(old, logits=old.b.T, detach="agreement"), example()) < 1e-7
    with pytest.raises(AssertionError, match="the gradient of `b`"):
        compare(old, port(old, logits=old.b.T, detach=True), example())


def test_nan_does_not_pass():
    old = Plain()
    with pytest.raises(AssertionError, match="not finite"):
        compare(old, port(old, activation=lambda s: s * torch.nan), example())
    with pytest.raises(ValueError, match="nothing could be compared"):
        compare(*[port(old, activation=lambda s: s * torch.nan)] * 2, example())


def test_the_migration_guide_checks_its_port():
    run_guide("Checking a port", old=Plain(), x=example())
    with pytest.raises(AssertionError, match="differs"):
        run_guide("Checking a port", old=Plain(iterations=2), x=example())


def test_bad_input():
    old = Plain()
    with pytest.raises(AssertionError, match="not a rearrangement"):
        compare(old, RoutingCapsules(7, 4, 3, 5), example())
    with pytest.raises(AssertionError, match="new raises"):
        compare(old, nn.Linear(3, 3), example())
    with pytest.raises(ValueError, match="old cannot run the example inputs"):
        compare(old, port(old), torch.randn(4, 7, 5))
    with pytest.raises(TypeError, match=r"new must be a torch\.nn\.Module"):
        compare(old, lambda x: x, example())
