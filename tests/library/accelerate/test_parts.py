"""Routing in a function or a method of a layer that cannot be replaced whole."""

import copy
import pickle
import sys

import pytest
import torch
from plain_layers import assert_same
from torch import nn
from torch.nn import functional as F

from hcapsnet_ext import SlowPathWarning, accelerate

pytestmark = pytest.mark.slow
THIS = sys.modules[__name__]
GAIN, STEP = 1.0, 0


def route(votes, logits, iterations, twist=""):
    """From votes [B, I, J, E, *positions] to capsules [B, J, E, *positions]."""
    for _ in range(iterations):
        c = (logits.clamp(max=1e4) if twist == "clamp" else logits).softmax(2)
        s = ((F.dropout(c, 1e-4) if twist == "dropout" else c) * votes).sum(1, keepdim=True)
        length = s.norm(dim=3, keepdim=True)
        v = s * length / (1 + length**2)
        agreement = ((votes.detach() if twist == "detach" else votes) * v).sum(3, keepdim=True)
        logits = logits.add_(agreement.mean(0)) if twist == "in place" else logits + agreement
    return v.squeeze(1)


class WithFunction(nn.Module):
    def __init__(self, twist=""):
        super().__init__()
        self.conv, self.twist, self.iterations = nn.Conv1d(2, 7 * 3 * 5, 3), twist, 3
        self.logits = nn.Parameter(torch.zeros(1, 7, 3, 1, 1))

    def votes(self, x):
        return self.conv(x).unflatten(1, (7, 3, 5))

    def forward(self, x):
        return GAIN * route(self.votes(x), self.logits, self.iterations if self.training else 2, self.twist)


class WithMethod(WithFunction):
    calls = 0

    def routing(self, votes):
        return route(votes, self.logits, self.iterations if self.training else 2, self.twist)

    def forward(self, x):
        self.calls += 1
        return self.routing(self.votes(x))


class WithStaticMethod(WithFunction):
    routing = staticmethod(route)

    def forward(self, x):
        return self.routing(self.votes(x), self.logits, self.iterations)


PARTS = {WithFunction: "route", WithMethod: "routing", WithStaticMethod: "routing"}


def signals(batch=3, length=6):
    return torch.randn(batch, 2, length)


def runs_on_kernels(model):
    with torch.profiler.profile() as profile:
        model(signals())
    return any("hcapsnet" in event.name for event in profile.events())


@pytest.fixture(scope="module", params=PARTS)
def prepared(request):
    torch.manual_seed(0)
    model = request.param()
    old, before = copy.deepcopy(model), (route, dict(vars(request.param)))
    report = accelerate(model, signals())
    assert list(report.replaced) == [PARTS[request.param]] and not report.left
    assert (route, dict(vars(request.param))) == before
    return old, model


@pytest.fixture
def pair(prepared):
    return copy.deepcopy(prepared)


@pytest.mark.parametrize("training", [True, False])
def test_a_part_is_replaced_for_this_model_alone(pair, training):
    old, model = (each.train(training) for each in pair)
    assert runs_on_kernels(model) and not runs_on_kernels(old)
    assert list(model.state_dict()) == list(old.state_dict()) and isinstance(model, type(old))
    assert_same(old, model, signals(5, 9))


def test_a_pickle_runs_on_the_kernels_unless_the_code_was_edited(pair, monkeypatch):
    old, model = pair
    saved = pickle.dumps(model)
    assert runs_on_kernels(pickle.loads(saved))
    monkeypatch.setattr(route, "__code__", (lambda votes, b, n, twist: (votes * b).sum(1)).__code__)
    with pytest.warns(SlowPathWarning, match="code has changed"):
        assert_same(old, pickle.loads(saved), signals())


def test_it_compiles_whole_with_the_kernels(pair, monkeypatch):
    old, model = pair
    graphs, x = [], signals()
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    torch.testing.assert_close(compiled(x), old(x))
    assert "hcapsnet" in graphs[0].code


def test_it_runs_in_other_dtypes(pair):
    old, model, x = *pair, signals()
    expected = old(x)
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(x).float(), expected, rtol=0.05, atol=0.02)
    torch.testing.assert_close(model.bfloat16()(x.bfloat16()).float(), expected, rtol=0.05, atol=0.02)


def test_an_unchecked_call_is_obeyed_and_can_be_accelerated_again(pair):
    old, model = pair
    old.iterations = model.iterations = 4
    with pytest.warns(SlowPathWarning, match="`iterations`"):
        assert_same(old, model, signals())
    assert accelerate(model, signals()).replaced
    for iterations in (4, 3):
        old.iterations = model.iterations = iterations
        assert_same(old, model, signals())


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("name", "value"), [("GAIN", 2.0), ("route", lambda votes, *_: votes.sum(1))])
def test_a_changed_global_of_the_caller_is_obeyed(name, value, compiles, monkeypatch):
    model, x = WithFunction(), signals(3, 3)
    old = copy.deepcopy(model)
    assert accelerate(model, x).replaced
    torch.compiler.reset()
    run = torch.compile(model, backend="eager") if compiles else model
    run(x)
    monkeypatch.setattr(THIS, name, value)
    with pytest.warns(SlowPathWarning, match=f"`{name}` has changed"):
        torch.testing.assert_close(run(x), old(x))


@pytest.mark.parametrize("kind", [WithFunction, WithMethod])
@pytest.mark.parametrize(
    ("twist", "said"),
    [("clamp", "clamp"), ("dropout", "dropout"), ("detach", "gradient"), ("in place", "changes|leaf")],
)
def test_a_look_alike_is_left(kind, twist, said):
    model = kind(twist)
    model.logits.requires_grad_(twist != "in place")
    report = accelerate(model, signals(3, 3))
    assert not report.replaced and type(model) is kind
    assert any(word in report.left[PARTS[kind]] for word in said.split("|"))


class DropsInTraining(WithFunction):
    def forward(self, x):
        return route(self.votes(x), self.logits, 3, "dropout" if self.training else "")


def test_a_function_that_drops_only_in_the_other_mode_is_left():
    assert "dropout" in accelerate(DropsInTraining().eval(), signals(3, 3)).left["route"]


def advance():
    global STEP
    STEP += 1


class CountsSteps(WithFunction):
    def forward(self, x):
        advance()
        return STEP * route(self.votes(x), self.logits, 3)


def test_a_function_is_left_if_its_caller_assigns_a_global():
    assert not accelerate(CountsSteps(), signals(3, 3)).replaced


class NamesItsOwnClass(WithFunction):
    def forward(self, x):
        return route(self.votes(x), self.logits, 3) * {NamesItsOwnClass: 1}[type(self)]


def test_a_layer_that_fails_as_a_subclass_is_left():
    assert not accelerate(NamesItsOwnClass(), signals(3, 3)).replaced


def test_a_hook_that_a_method_might_call_is_obeyed():
    model = WithMethod()
    assert accelerate(model, signals(3, 3)).replaced
    model.conv.register_forward_hook(lambda *args: None)
    with pytest.warns(SlowPathWarning, match="has a hook"):
        model(signals(3, 3))
    assert "has a hook" in accelerate(model, signals(3, 3)).left["routing"]
