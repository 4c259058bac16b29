import pytest
import torch

from hcapsnet_ext import SpreadLoss

ACTIVATIONS, TARGET = torch.tensor([[0.75, 0.5, 0.125], [0.25, 0.5, 0.0]]), torch.tensor([0, 2])
LOSSES = torch.tensor([0.25**2, 0.75**2 + 1])  # at a margin of ½


@pytest.mark.parametrize("margin", [0.5, torch.tensor(0.5)], ids=["number", "tensor"])
def test_each_reduction(margin):
    for reduction, expected in (("none", LOSSES), ("sum", LOSSES.sum()), ("mean", LOSSES.mean())):
        assert torch.equal(SpreadLoss(reduction)(ACTIVATIONS, TARGET, margin), expected)


def test_gradients():
    assert torch.autograd.gradcheck(SpreadLoss(), (ACTIVATIONS.double().requires_grad_(), TARGET, 0.45))


def test_half_precision_small_integers_and_an_empty_batch():
    torch.testing.assert_close(SpreadLoss()(ACTIVATIONS.half(), TARGET.byte(), 0.5), LOSSES.mean())
    assert SpreadLoss()(ACTIVATIONS[:0], TARGET[:0], 0.5) == 0


def test_the_schedules():
    assert [SpreadLoss.linear_margin(step, 10) for step in (0, 5, 10, 99)] == pytest.approx(
        [0.2, 0.55, 0.9, 0.9]
    )
    margins = [SpreadLoss.sigmoid_margin(step) for step in (0, 200_000, 10**12)]
    assert margins == pytest.approx([0.214209, 0.595, 0.989964], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_rising_margin_is_not_compiled_again(kind):
    torch.compiler.reset()
    compiled = torch.compile(SpreadLoss(), backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for margin in (0.2, 0.3, 0.4):
            arguments = ACTIVATIONS, TARGET, kind(margin)
            torch.testing.assert_close(compiled(*arguments), SpreadLoss()(*arguments))


def test_symbolic_trace():
    assert torch.fx.symbolic_trace(SpreadLoss())(ACTIVATIONS, TARGET, 0.5) == LOSSES.mean()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ACTIVATIONS[0], TARGET, 0.5), "input must be activations"),
        ((ACTIVATIONS.long(), TARGET, 0.5), "input must be float32"),
        ((ACTIVATIONS, TARGET[:1], 0.5), "target must have shape"),
        ((ACTIVATIONS, TARGET.float(), 0.5), "integer class indices"),
        ((ACTIVATIONS, TARGET + 1, 0.5), "index 3 is out of bounds"),
        ((ACTIVATIONS, TARGET - 1, 0.5), "index -1 is out of bounds"),
        ((ACTIVATIONS, TARGET, -0.5), "margin must be"),
        ((ACTIVATIONS, TARGET, torch.ones(3)), "margin must be one number"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        SpreadLoss()(*arguments)
