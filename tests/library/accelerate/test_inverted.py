"""Inverted routing, and layers that only look like it."""

import copy
import pickle

import pytest
import torch
from plain_layers import assert_same
from torch import nn
from torch.nn import functional as F

from hcapsnet_ext import InvertedCapsules, SlowPathWarning, accelerate

pytestmark = pytest.mark.slow


class Capsules(nn.Module):
    def __init__(self, weight="idje", iterations=2, eps=1e-5, twist=""):
        super().__init__()
        self.axes, self.iterations, self.twist = weight, iterations, twist
        sizes = {"i": 7, "j": 3, "d": 4, "e": 9, "p": 3, "q": 3}
        self.weight = nn.Parameter(0.1 * torch.randn([sizes[letter] for letter in weight]))
        self.norm, self.dropout = nn.LayerNorm(9, eps), nn.Dropout(1e-4 if twist == "dropout" else 0.0)

    def example(self, batch=2):
        return torch.randn(batch, 7, 9 if "p" in self.axes else 4)

    def forward(self, x, v=None):
        if "p" in self.axes:
            votes = torch.einsum(f"birq,{self.axes}->bijrp", x.unflatten(2, (3, 3)), self.weight).flatten(3)
        else:
            votes = torch.einsum(f"bid,{self.axes}->bije", x, self.weight)
        logits = torch.zeros_like(votes[..., 0])
        for _ in range(self.iterations):
            if v is not None:
                agreement = (votes * (v.detach() if self.twist == "detach" else v)[:, None]).sum(-1)
                agreement = agreement / (3.001 if self.twist == "temperature" else 3)
                logits = logits + agreement if self.twist == "accumulation" else agreement
            c = F.softmax(logits.clamp(max=1e4) if self.twist == "clamp" else logits, 2)
            v = self.norm(self.dropout((c[..., None] * votes).sum(1)))
        return v


@pytest.mark.parametrize(("weight", "iterations"), [("idje", 3), ("jed", 2), ("iqpj", 2), ("jipq", 1)])
def test_it_is_replaced_and_the_reported_call_builds_the_same_layer(weight, iterations):
    layer = Capsules(weight, iterations)
    old = copy.deepcopy(layer)
    found = accelerate(layer, layer.example()).replaced[""]
    assert found.description.startswith("inverted routing")
    assert_same(old, pickle.loads(pickle.dumps(layer)), layer.example(5))
    port = eval(found.call, {"InvertedCapsules": InvertedCapsules, "layer": old})
    torch.testing.assert_close(port(x := layer.example()), old(x), rtol=1e-4, atol=1e-4)


class Concurrent(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.capsules = Capsules("iqpj", 1, **options)

    def forward(self, x):
        return self.capsules(x, self.capsules(x))


def test_it_may_continue_from_an_earlier_result():
    model = Concurrent()
    old, x = copy.deepcopy(model), model.capsules.example(4)
    assert accelerate(model, model.capsules.example()).replaced
    assert_same(old, model, x)
    expected = old(x)
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(x).float(), expected, rtol=0.05, atol=0.1)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), old(x))
    old.capsules.norm.eps = model.capsules.norm.eps = 0.1
    with pytest.warns(SlowPathWarning, match="`norm.eps` has changed"):
        assert_same(old, model, x)


@pytest.mark.parametrize(
    "options",
    [
        *({"twist": twist} for twist in ("clamp", "dropout", "detach", "temperature", "accumulation")),
        *({"eps": eps} for eps in (1e-6, 1.01e-5, 1e-12)),
    ],
    ids=str,
)
def test_a_look_alike_is_left(options):
    layer = Capsules(iterations=3, **options).eval()
    report = accelerate(layer, layer.example())
    assert list(report.left) == [""] and type(layer) is Capsules


def test_a_detached_start_is_left():
    model = Concurrent(twist="detach")
    assert "gradient of the argument `v`" in accelerate(model, model.capsules.example()).left["capsules"]
