"""An accelerated model is still its user's model, and `accelerate` changes nothing else."""

import copy
import inspect
import pickle
import random
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from plain_layers import Masked, Net, Plain, assert_same, variant
from torch import nn
from torch.nn.utils import parametrizations, prune

from hcapsnet_ext import RoutingCapsules, SlowPathWarning, accelerate

ITERATIONS = 3


@pytest.fixture(scope="module")
def prepared():
    torch.manual_seed(0)
    model = Net()
    old = copy.deepcopy(model)
    return old, model, accelerate(model, torch.randn(4, 6))


@pytest.fixture
def pair(prepared):
    return copy.deepcopy(prepared[:2])


def batch(size=5):
    return torch.randn(size, 6)


def runs_on_kernels(model, *args):
    with torch.profiler.profile() as profile:
        model(*args)
    return any("hcapsnet" in event.name for event in profile.events())


def test_the_report_has_the_times_and_the_call(prepared):
    report = prepared[2]
    found = report.replaced["capsules"]
    assert list(report.replaced) == ["capsules"] and not report.left
    assert found.seconds_before > 0 and found.seconds_after > 0
    assert "I=7, D=4, J=3, E=5" in str(report) and "ms before" in str(report) and found.call in str(report)


def test_nothing_else_changes():
    model, x, seen = Net(), batch(), []
    model.lock, model.kept = threading.Lock(), model.capsules.weight * 2  # `deepcopy` refuses both
    model.capsules.weight.requires_grad_(False)
    model.features[2].eval()
    model.capsules.register_forward_hook(lambda *args: seen.append(1))
    parameters, state = dict(model.named_parameters()), copy.deepcopy(model.state_dict())
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    with torch.inference_mode():
        assert accelerate(model, x).replaced

    assert torch.equal(torch.get_rng_state(), generators[0]) and torch.get_default_dtype() == torch.float32
    assert (random.getstate(), np.random.get_state()[1].tolist()) == generators[1:]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(value is parameters[name] and value.grad is None for name, value in model.named_parameters())
    assert model.training and not model.features[2].training and len(seen) == 1
    assert isinstance(model.capsules, Plain) and type(model.capsules).__name__ == "Plain"
    assert list(inspect.signature(model.capsules.forward).parameters) == ["x"]
    model(x).sum().backward()
    assert len(seen) == 2 and model.capsules.weight.grad is None and model.features[0].weight.grad.any()


def test_buffers_that_a_lambda_reaches_are_restored():
    model = Net()
    model.norm = nn.BatchNorm1d(6)
    model.normalise = lambda x: model.norm(x)  # A copy of the model still calls the original's norm.
    model.register_forward_pre_hook(lambda module, args: module.normalise(*args))
    state = copy.deepcopy(model.state_dict())
    assert accelerate(model, batch()).replaced
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.slow
def test_it_runs_under_autocast_and_exports(pair):
    old, model, x = pair[0].eval(), pair[1].eval(), batch()
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(x).float(), old(x).float(), rtol=0.05, atol=1e-3)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), old(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_the_kernels_with_its_own_weights(pair, duplicate):
    old, model = pair
    other = duplicate(model.eval())
    model.capsules.weight.data.zero_()
    assert runs_on_kernels(other, batch()) and not runs_on_kernels(old.eval(), batch())
    x = batch()
    torch.testing.assert_close(other(x), old(x))


def test_a_pickle_whose_class_was_edited_runs_the_new_code(pair, monkeypatch):
    old, model = pair
    saved = pickle.dumps(model)
    monkeypatch.setattr(Plain.couple, "__code__", (lambda self, logits: logits.softmax(1)).__code__)
    with pytest.warns(SlowPathWarning, match="code has changed"):
        assert_same(old, pickle.loads(saved), batch())


@pytest.mark.slow
def test_it_compiles_whole_and_notices_a_later_change(pair):
    old, model = (each.double().eval() for each in pair)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for each in pair:
        each.capsules.weight.data.mul_(10)
    for x in (batch(5).double(), batch(9).double()):
        results = [
            (v := run(x), torch.autograd.grad(v.sum(), run.capsules.weight)) for run in (compiled, old)
        ]
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
    old.capsules.iterations = model.capsules.iterations = 1
    with pytest.warns(SlowPathWarning, match="`iterations` has changed"):
        torch.testing.assert_close(compiled(x), old(x))


def test_it_moves_to_other_dtypes_and_devices(pair):
    old, model, x = pair[0].eval(), pair[1].eval(), batch()
    assert_same(old, model, x)
    torch.testing.assert_close(model.bfloat16()(x.bfloat16()), old(x).bfloat16(), rtol=0.05, atol=1e-3)
    assert model.to("meta")(x.bfloat16().to("meta")).shape == (5, 3)


@pytest.mark.gpu
def test_it_moves_to_a_gpu(pair):
    old, model, x = pair[0].eval(), pair[1].eval(), batch()
    torch.testing.assert_close(model.cuda()(x.cuda()).cpu(), old(x), rtol=1e-2, atol=1e-4)


def test_it_trains_under_ddp(pair, tmp_path):
    old, model, x = pair[0].eval(), pair[1].eval(), batch()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        for run in (wrapped, old, wrapped, old):
            run(x).sum().backward()
        with pytest.raises(TypeError, match="do that afterwards"):
            accelerate(wrapped, x)
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(model.capsules.weight.grad, old.capsules.weight.grad)


@pytest.mark.parametrize(
    "change", [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), parametrizations.weight_norm]
)
def test_the_weight_may_be_pruned_or_parametrized_afterwards(pair, change):
    x = batch()
    for model in pair:
        change(model.eval().capsules)
    torch.testing.assert_close(pair[1](x), pair[0](x))


def test_a_changed_attribute_is_obeyed_and_can_be_accelerated_again(pair):
    old, model = pair
    model.capsules.note = "no code reads this"
    assert_same(old, model, batch())
    old.capsules.iterations = model.capsules.iterations = 2
    with pytest.warns(SlowPathWarning, match="`iterations` has changed"):
        assert_same(old, model, batch())
    assert ", 2, " in accelerate(model, batch()).replaced["capsules"].call
    for iterations in (2, 3):
        old.capsules.iterations = model.capsules.iterations = iterations
        assert_same(old, model, batch())
        assert runs_on_kernels(model, batch())


@pytest.mark.parametrize(
    ("count", "change"),
    [
        (lambda self: ITERATIONS, lambda layer, patch: patch.setattr(sys.modules[__name__], "ITERATIONS", 1)),
        (lambda self: self.config.steps, lambda layer, patch: setattr(layer.config, "steps", 1)),
        (lambda self: self.config.table["steps"], lambda layer, patch: layer.config.table.update(steps=1)),
        (lambda self: getattr(self, "steps", 3), lambda layer, patch: setattr(layer, "steps", 1)),
        (lambda self: 3, lambda layer, patch: setattr(layer, "count", lambda: 1)),
    ],
    ids=["global", "nested", "dictionary", "new attribute", "method"],
)
def test_other_changes_are_obeyed(count, change, monkeypatch):
    layer, x = variant(count=count), torch.randn(2, 7, 4)
    layer.config = SimpleNamespace(steps=3, table={"steps": 3})
    accelerate(layer, x)
    assert_same(Plain(), layer, x)
    change(layer, monkeypatch)
    with pytest.warns(SlowPathWarning, match="has changed"):
        assert_same(Plain(iterations=1), layer, x)


class Stepped(Plain):
    def forward(self, x, steps=3):
        votes = self.votes(x)
        logits = self.start(votes)
        for _ in range(steps):
            v = self.squash(self.total(self.couple(logits), votes, False))
            logits = self.update(logits, votes, v)
        return v


def test_other_arguments_are_obeyed():
    layer, x = Stepped(), torch.randn(2, 7, 4)
    accelerate(layer, x)
    assert_same(Stepped(), layer, x, steps=3)
    with pytest.warns(SlowPathWarning, match="`steps` is not as in the example"):
        assert_same(Stepped(), layer, x, 1)


def test_a_mask_that_the_example_lacked_is_obeyed():
    layer, x = Masked("before"), torch.randn(2, 7, 4)
    accelerate(layer, x)
    with pytest.warns(SlowPathWarning, match="`mask` is not as in the example"):
        assert_same(Masked("before"), layer, x, torch.arange(7).expand(2, 7) < 4)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.capsules = self.same = Masked("before")

    def forward(self, x, mask):
        return self.capsules(x, mask=mask) + self.same(x[:, :3])


@pytest.mark.slow
def test_a_layer_may_be_called_twice_in_different_ways():
    model, example = Twice(), (torch.randn(2, 7, 4), torch.arange(7).expand(2, 7) < 4)
    assert list(accelerate(model, *example).replaced) == ["capsules"]
    assert_same(Twice(), model, *example)


def test_a_hook_inside_the_layer_is_still_called():
    layer, x, seen = variant(couple=lambda self, b: self.softmax(b)), torch.randn(2, 7, 4), []
    layer.softmax = nn.Softmax(2)
    assert accelerate(layer, x).replaced
    layer.softmax.register_forward_hook(lambda *args: seen.append(1))
    with pytest.warns(SlowPathWarning, match="has a hook"):
        layer(x)
    assert len(seen) == 3
    assert "has a hook" in accelerate(layer, x).left[""]


def test_our_own_layer_is_reported_as_such():
    report = accelerate(Net(RoutingCapsules(7, 4, 3, 5)), batch())
    assert str(report) == "left capsules: it already runs on the kernels"


@pytest.mark.parametrize(
    ("model", "example", "error", "said"),
    [
        (nn.TransformerEncoderLayer(6, 2, 4), (batch(),), ValueError, "found no routing in Transformer"),
        (Net(), (torch.randn(5, 7),), ValueError, "cannot run the example inputs: RuntimeError: mat1"),
        (Net(), (), ValueError, "cannot run the example inputs: TypeError.*missing"),
        (Net, (batch(),), TypeError, "model must be a torch.nn.Module"),
    ],
)
def test_bad_input_gets_a_message_and_an_unchanged_model(model, example, error, said):
    before = pickle.dumps(model)
    with pytest.raises(error, match=said):
        accelerate(model, *example)
    assert pickle.dumps(model) == before
