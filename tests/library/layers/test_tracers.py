"""Every layer under torch.fx, torch.compile, export and pickle."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hcapsnet_ext as caps

pytestmark = pytest.mark.slow

U, MAP = (2, 5, 4), (2, 2, 3, 3, 4)


def conv(**options):
    return caps.ConvCapsules(2, 4, 3, 4, 2, padding=1, **options)


# The layer, and its inputs' shapes.
OF_OTHER_RULES = {
    "attention": (lambda: caps.AttentionCapsules(5, 4, 3, 2, return_coupling=True), [U]),
    "kmeans": (lambda: caps.KMeansCapsules(5, 4, 3, 2, 1, similarity="pearson"), [U]),
    "inverted": (lambda: caps.InvertedCapsules(5, 4, 3, 4, matrix_pose=True), [U]),
    "conv-self": (lambda: conv(routing=caps.SelfRoutingCapsules, return_coupling=True), [MAP, MAP[:-1]]),
    "module": (lambda: caps.RoutingCapsules(5, 4, 3, 2, 2, activation=nn.PReLU()), [U]),
}
LAYERS = OF_OTHER_RULES | {
    "self": (lambda: caps.SelfRoutingCapsules(5, 4, 3, 2), [U, U[:-1]]),
    "dynamic": (lambda: caps.RoutingCapsules(5, 4, 3, 2, bias=True, learn_logits=True), [U]),
    "function": (lambda: caps.RoutingCapsules(5, 4, 3, 2, activation=torch.tanh), [U]),
    "conv": (lambda: conv(softmax_over="inputs"), [MAP]),
    "primary": (lambda: caps.PrimaryCapsules(2, in_channels=2, capsule_types=3, kernel_size=2), [MAP[:-1]]),
    "loss": (lambda: caps.MarginLoss(weight=torch.rand(5)), [U, U[:-1]]),
}


class OneInput(nn.Sequential):
    def forward(self, x):
        return self[0](x)


class TwoInputs(nn.Sequential):
    def forward(self, x, y):
        return self[0](x, y)


def build(name):
    make, shapes = LAYERS[name]
    layer = make()
    return layer, (OneInput, TwoInputs)[len(shapes) - 1](layer), tuple(torch.rand(shape) for shape in shapes)


def step(model, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = model(*leaves)
    first = results if isinstance(results, torch.Tensor) else results[0]
    return results, torch.autograd.grad(first.sin().sum(), [*leaves, *sorted_parameters(model)])


def sorted_parameters(model):
    return [parameter for _, parameter in sorted(model.named_parameters())]


@pytest.mark.parametrize("name", LAYERS)
def test_symbolic_trace(name):
    layer, model, inputs = build(name)
    for module in (layer, model):
        traced = torch.fx.symbolic_trace(module)
        for version in (traced, copy.deepcopy(traced), pickle.loads(pickle.dumps(traced))):
            assert_close(step(version, inputs), step(module, inputs))


def test_a_traced_layer_still_takes_its_options_and_checks_its_input():
    layer, mask = caps.KMeansCapsules(5, 4, 3, 2), torch.rand(2, 5) < 0.5
    traced, u = torch.fx.symbolic_trace(layer), torch.rand(U)
    assert_close(traced(u, mask, return_coupling=True), layer(u, mask, return_coupling=True))
    with pytest.raises(ValueError, match=r"^u must have shape"):
        traced(u[:, 1:])


@pytest.mark.parametrize("name", LAYERS)
def test_pickle(name):
    layer, _, inputs = build(name)
    assert_close(step(pickle.loads(pickle.dumps(layer)), inputs), step(layer, inputs))


@pytest.mark.parametrize("name", [*OF_OTHER_RULES, "loss"])
def test_compile_makes_one_graph_for_every_batch(name):
    _, model, inputs = build(name)
    # An eager call on few samples stores its votes, and so sums in another order.
    model, inputs = model.double(), [x.double() if x.is_floating_point() else x for x in inputs]
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for copies, stance in ((5, "default"), (6, "fail_on_recompile")):
        batch = [torch.cat([x] * copies) for x in inputs]
        with torch.compiler.set_stance(stance):
            assert_close(step(compiled, batch), step(model, batch))


@pytest.mark.parametrize("name", OF_OTHER_RULES)
def test_export(name):
    _, model, inputs = build(name)
    batch, file = {0: torch.export.Dim("batch")}, io.BytesIO()
    torch.export.save(torch.export.export(model, inputs, dynamic_shapes=[batch] * len(inputs)), file)
    larger = [torch.cat([x] * 3) for x in inputs]
    assert_close(step(torch.export.load(file).module(), larger), step(model, larger))
