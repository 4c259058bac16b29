"""`accelerate` finds the departures that published layers have, and leaves look-alikes alone."""

import copy
import random

import pytest
import torch
from plain_layers import Masked, Plain, assert_same, variant
from torch import nn
from torch.autograd import Variable
from torch.nn import functional as F

import hcapsnet_ext
from hcapsnet_ext import accelerate, compare


def agreement(votes, v):
    return (votes * v[:, None]).sum(-1)


def length(s):
    return s.norm(dim=-1, keepdim=True)


def square(s):
    return (s * s).sum(-1, keepdim=True)


def kmeans(self, x):
    votes = self.votes(x)
    s = votes.sum(1) / 3
    for _ in range(2):
        s = self.total(agreement(votes, F.normalize(s, dim=-1)).softmax(2), votes, False)
    return s


def attention(self, x):
    votes = self.votes(x)
    s = self.total((agreement(votes, votes.sum(1)) / 5**0.5).softmax(2) + self.b, votes, False)
    return (1 - torch.exp(-length(s))) * s / length(s)


DETACHED = {
    "total": lambda self, c, votes, last: Plain.total(self, c, votes if last else votes.detach(), last),
    "update": lambda self, logits, votes, v: logits + agreement(votes.detach(), v),
}
LEARNED = {"tensors": {"b": (7, 3)}, "start": lambda self, votes: self.b.expand(votes.shape[:3])}
# The steps that differ from the paper's, and what the equivalent call must say.
DEPARTURES = {
    "none": ({}, '(layer.weight, "I J E D", 3, eps=0)'),
    "one iteration": ({"options": {"iterations": 1}}, '"I J E D", 1'),
    "seven iterations": ({"options": {"iterations": 7}}, '"I J E D", 7'),
    "equal sizes": ({"options": {"weight": "jide", "j": 7, "e": 4}}, '"J I D E"'),
    "shared weights": ({"options": {"weight": "dje"}}, '"D J E"'),
    "merged axes": (
        {
            "tensors": {"weight": (1, 7, 4, 15)},
            "votes": lambda self, x: (x[:, :, None] @ self.weight).view(len(x), 7, 3, 5),
        },
        '"1 I D (J E)", 3, J=3',
    ),
    "softmax over inputs": ({"couple": lambda self, b: b.softmax(1)}, 'softmax_over="inputs"'),
    "leaky": ({"couple": lambda self, b: F.pad(b, (0, 1)).softmax(2)[..., :-1]}, "leaky=True"),
    "sigmoid": ({"couple": lambda self, b: b.sigmoid()}, "coupling=torch.sigmoid"),
    "batch mean": ({"update": lambda self, b, votes, v: b + agreement(votes, v).mean(0)}, "batch_mean=True"),
    "replaced logits": ({"update": lambda self, b, votes, v: agreement(votes, v)}, "accumulate=False"),
    "detached votes": (DETACHED, "detach=True"),
    "learned logits": (LEARNED, "logits=layer.b"),
    "detached agreement": (
        LEARNED | {"update": lambda self, b, votes, v: b + agreement(votes, v).data},
        'detach="agreement"',
    ),
    "bias": (
        {"tensors": {"b": (5, 3)}, "total": lambda self, *args: Plain.total(self, *args) + self.b.T},
        'bias=(layer.b, "E J")',
    ),
    "one bias for all": (
        {"tensors": {"b": (5,)}, "total": lambda self, *args: Plain.total(self, *args) + self.b},
        "expand(3, 5)",
    ),
    "squash along J": ({"squash": lambda self, s: Plain.squash(self, s, 1)}, "over='J'"),
    "each number squashed": ({"squash": lambda self, s: Plain.squash(self, s[..., None])[..., 0]}, "over=''"),
    "another constant": ({"squash": lambda self, s: s * length(s) / (0.5 + square(s))}, "squash_k=0.5"),
    "epsilon in the root": (
        {"squash": lambda self, s: s * square(s) / (1 + square(s)) / (square(s) + 1e-6).sqrt()},
        "eps=1e-06",
    ),
    "epsilon in the square": (
        {"squash": lambda self, s: s * (square(s) + 1e-6).sqrt() / (1 + square(s) + 1e-6)},
        "eps_at='square'",
    ),
    "a squash of its own": (
        {"squash": lambda self, s: s * length(s) / (1 + length(s) ** 3)},
        "activation=layer.squash",
    ),
    "a squash of its own that takes an axis": (
        {
            "total": lambda self, *args: self.nonlinearity(Plain.total(self, *args), 2),
            "squash": lambda self, s: s,
            "nonlinearity": lambda self, s, dim: s / (1 + s.norm(dim=dim, keepdim=True)),
        },
        "activation=lambda s: layer.nonlinearity(s, -1)",
    ),
    "asks for float32": ({"start": lambda self, votes: torch.zeros(votes.shape[:3]).float()}, "3, eps=0)"),
    "k-means": ({"forward": kmeans}, 'KMeansCapsules.from_weight(layer.weight, "I J E D", 2'),
    "attention": ({"forward": attention, "tensors": {"b": (7, 3)}}, "AttentionCapsules"),
}


@pytest.mark.parametrize("name", DEPARTURES)
def test_a_departure_is_matched_and_the_reported_call_is_equivalent(name):
    steps, said = DEPARTURES[name]
    layer = variant(**steps)
    nn.init.normal_(layer.weight, std=0.1)
    old = copy.deepcopy(layer)
    report = accelerate(layer, torch.randn(3, 7, 4))
    assert not report.left and said in report.replaced[""].call
    for batch in (1, 6):
        assert_same(old, layer, torch.randn(batch, 7, 4))
    assert_same(old.eval(), layer.eval(), torch.randn(2, 7, 4))

    old, x = old.double(), torch.randn(3, 7, 4).double()
    for parameter in old.parameters():
        nn.init.normal_(parameter)
    port = eval(report.replaced[""].call, vars(hcapsnet_ext) | {"layer": old, "torch": torch})
    torch.testing.assert_close(port(x), old(x))


SHAPES = {
    "D before I": ({"options": {"given": "bdi", "result": "jbe"}}, lambda b: (b, 4, 7)),
    "batch second": ({"options": {"given": "ibd", "result": "bej"}}, lambda b: (7, b, 4)),
    "flat": (
        {
            "votes": lambda self, x: Plain.votes(self, x.view(-1, 7, 4)),
            "finish": lambda self, v, c: v.flatten(1),
        },
        lambda b: (b, 28),
    ),
    "feature map": (
        {
            "options": {"i": 12},
            "votes": lambda self, x: Plain.votes(
                self, x.view(-1, 2, 4, 2, 3).permute(0, 3, 4, 1, 2).reshape(-1, 12, 4)
            ),
        },
        lambda b: (b, 8, 2, 3),
    ),
    "bare squeeze": ({"finish": lambda self, v, c: v.squeeze()}, lambda b: (b, 7, 4)),
    "three results": (
        {"finish": lambda self, v, c: (v.norm(dim=-1), v[..., None], c.mT)},
        lambda b: (b, 7, 4),
    ),
    "given votes": ({"votes": lambda self, x: x.transpose(1, 2)}, lambda b: (b, 3, 7, 5)),
    "given votes at each position": (
        {
            "votes": lambda self, x: x.flatten(0, 2),
            "forward": lambda self, x: Plain.forward(self, x).unflatten(0, x.shape[:3]),
        },
        lambda b: (b, 2, 4, 7, 3, 5),
    ),
    "random logits": ({"start": lambda self, votes: torch.randn(len(votes), 3, 7).mT}, lambda b: (b, 7, 4)),
    "last bias": (
        {
            "tensors": {"b": (3, 5)},
            "total": lambda self, c, votes, last: Plain.total(self, c, votes, last) + (self.b if last else 0),
        },
        lambda b: (b, 7, 4),
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_arguments_and_results_keep_their_form(name):
    steps, shape = SHAPES[name]
    layer = variant(**steps)
    old = copy.deepcopy(layer)
    assert accelerate(layer, torch.randn(shape(3))).replaced
    for batch in (1, 5):
        assert_same(old, layer, torch.randn(shape(batch)))


def test_a_result_keeps_its_strides_and_may_be_changed_in_place():
    layer, x = variant(finish=lambda self, v, c: v.contiguous().transpose(0, 1)), torch.randn(2, 7, 4)
    strides = layer(x).stride()
    accelerate(layer, x)
    assert layer(x).stride() == strides
    layer(x).mul_(2).sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("style", "dtype"), [("before", torch.long), ("padding", torch.bool), ("after", torch.float32)]
)
def test_masks_on_sequences_of_any_length(style, dtype):
    def example(batch, inputs):
        kept = torch.arange(inputs) < torch.randint(1, inputs, (batch, 1))
        return torch.randn(batch, inputs, 4), (~kept if style == "padding" else kept).to(dtype)

    layer = Masked(style)
    old = copy.deepcopy(layer)
    assert accelerate(layer, *example(3, 6)).replaced
    x, mask = example(4, 11)
    assert_same(old, layer, x, mask=mask)
    # The layer gives an empty sample even couplings, or multiplies by the mask. The kernels do neither.
    mask[0] = {"before": 0, "padding": True, "after": 0.5}[style]
    with pytest.warns(hcapsnet_ext.SlowPathWarning, match="masks a whole sample"):
        assert_same(old, layer, x, mask=mask)


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-1e9, 1e9))


def remember(self, v, c):
    self.couplings = c
    return v


def count_calls(self, v, c):
    self.calls = getattr(self, "calls", 0) + 1
    return v


def learn_in_place(self, v, c):
    self.b.data += c.mean(0).data
    return v


def update_through_a_view(self, b, votes, v):
    step = torch.zeros_like(b)
    step.mT.add_(agreement(votes, v).mT)
    return b + step.clamp(-1e9, 1e9)


def skip_zero_inputs(self, x):
    return Plain.votes(self, torch.where(length(x).to(torch.bool), x, 1.0))


LOOK_ALIKES = {
    "a clamp that no probe reaches": ({"couple": lambda self, b: b.clamp(-1e9, 1e9).softmax(2)}, "`clamp`"),
    "a clamp behind a Variable": (
        {"update": lambda self, b, votes, v: b + Variable(agreement(votes, v).data).clamp(-1e9, 1e9)},
        "`clamp`",
    ),
    "a clamp after an update through a view": ({"update": update_through_a_view}, "`clamp`"),
    "zero inputs taken for padding": ({"votes": skip_zero_inputs}, "`to`"),
    "a branch on a value": ({"couple": lambda self, b: (b / 2 if b.max() > 1e9 else b).softmax(2)}, "`bool`"),
    "a rare dropout": ({"couple": lambda self, b: F.dropout(b.softmax(2), 1e-9, self.training)}, "`dropout`"),
    "a rare Python draw": ({"count": lambda self: 3 + (random.random() < 1e-9)}, "random numbers"),
    "a clipped gradient": ({"finish": lambda self, v, c: Clipped.apply(v)}, "backward pass"),
    "only v detached": ({"update": lambda self, b, votes, v: b + agreement(votes, v.detach())}, "gradient"),
    "detached logits": (LEARNED | {"start": lambda self, votes: self.b.detach()[None]}, "gradient of `b`"),
    "logits behind a Variable": (LEARNED | {"start": lambda self, votes: Variable(self.b)[None]}, "of `b`"),
    "a faint temperature": ({"couple": lambda self, b: (1.001 * b).softmax(2)}, "output differs"),
    "a term of high order": ({"couple": lambda self, b: (b + 1e-11 * b**5).softmax(2)}, "with votes of size"),
    "fewer steps without gradients": ({"count": lambda self: 2 + torch.is_grad_enabled()}, "differs"),
    "a temperature in evaluation": (
        {"couple": lambda self, b: (b if self.training else 2 * b).softmax(2)},
        "in evaluation",
    ),
    "stored couplings": ({"finish": remember}, "changes `couplings`"),
    "a counter": ({"finish": count_calls}, "changes `calls`"),
    "logits that persist": (LEARNED | {"finish": learn_in_place}, "changes `b`"),
    "a changed argument": (
        {"finish": lambda self, v, c: v, "votes": lambda self, x: Plain.votes(self, x.mul_(2) / 2)},
        "its argument `x`",
    ),
    "a second result": ({"finish": lambda self, v, c: (v, c.square())}, "also returns"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(name):
    steps, said = LOOK_ALIKES[name]
    layer = variant(**steps)
    kind, attributes = type(layer), set(vars(layer))
    report = accelerate(layer, torch.randn(3, 7, 4))
    assert not report.replaced and said in report.left[""]
    assert type(layer) is kind and set(vars(layer)) == attributes


@pytest.mark.parametrize(
    "steps",
    [
        {"count": lambda self: 3 if self.training else 4},
        {
            "update": lambda self, b, votes, v: (
                b + (agreement(votes, v).data if self.training else agreement(votes, v))
            )
        },
    ],
)
def test_each_mode_gets_its_own_rule(steps):
    layer, x = variant(**steps), torch.randn(3, 7, 4)
    old = copy.deepcopy(layer)
    assert list(accelerate(layer, x).replaced[""].other_calls) == ["in evaluation"]
    for training in (True, False):
        assert_same(old.train(training), layer.train(training), x)


def test_a_layer_that_changes_at_large_batches_is_replaced_at_the_examples_size_only():
    layer = variant(couple=lambda self, b: (2 * b if len(b) > 300 else b).softmax(2))
    old = copy.deepcopy(layer)
    accelerate(layer, torch.randn(4, 7, 4))
    assert_same(old, layer, torch.randn(4, 7, 4))
    with pytest.warns(hcapsnet_ext.SlowPathWarning, match="shape that was not checked"):
        assert_same(old, layer, torch.randn(301, 7, 4))
    assert not accelerate(old, torch.randn(301, 7, 4)).replaced


def test_compare_accepts_an_accelerated_layer():
    layer, x = Plain(), torch.randn(3, 7, 4)
    old = copy.deepcopy(layer)
    accelerate(layer, x)
    assert compare(old, layer, x) < 1e-9
