"""The building blocks under autograd, torch.func, autocast, the compiler and export."""

import io

import pytest
import torch
from small_models import SmallModel, assert_near, assert_same, loss_of, mask, step
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hcapsnet_ext import (
    RoutingCapsules,
    SlowPathWarning,
    agreement,
    dynamic_routing,
    softmax_coupling,
    squared_vote_lengths,
    squash,
    vote_transform,
)


class Rule(SmallModel):
    """Uses every block."""

    weight_shape, matrix_pose = (5, 3, 2, 4), False

    def __init__(self, backend):
        super().__init__()
        self.weight, self.backend = nn.Parameter(torch.zeros(self.weight_shape)), backend

    def make(self, batch):
        return torch.randn(batch, 5, 4), mask(batch, 5)

    def forward(self, u, input_mask):
        options = {"matrix_pose": self.matrix_pose, "backend": self.backend}
        lengths = squared_vote_lengths(u, self.weight, **options)
        s = vote_transform(u, self.weight, u.new_full((3,), 0.2), **options)
        logits = agreement(u, self.weight, s, **options) / (1 + lengths)
        c = softmax_coupling(logits, input_mask=input_mask, leaky=True, backend=self.backend)
        return squash(vote_transform(u, self.weight, c, **options), backend=self.backend), c


class PoseRule(Rule):
    weight_shape, matrix_pose = (5, 3, 2, 2), True


class SharedRule(Rule):
    weight_shape = (1, 3, 2, 4)


class BatchMean(Rule):
    def __init__(self, backend):
        SmallModel.__init__(self)
        options = {"activation": nn.Tanh(), "batch_mean": True, "return_coupling": True}
        self.layer = RoutingCapsules(5, 4, 3, 2, 2, bias=True, **options, backend=backend)

    def forward(self, u, input_mask):
        return self.layer(u, input_mask)


@pytest.fixture(params=[Rule, PoseRule, SharedRule, BatchMean], ids=lambda kind: kind.__name__)
def rule(request):
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("rule", [PoseRule, BatchMean])
def test_one_compiled_graph_serves_every_batch(rule):
    native, plain = rule.twins()
    model = torch.compile(native, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (7, 2, 33):
            inputs = native.sample(batch)
            assert_same(step(model, inputs, native.parameters()), step(plain, inputs))


@pytest.mark.slow
def test_inductor(launches):
    native, plain = Rule.twins(torch.float32)
    inputs = native.sample()
    assert_same(step(torch.compile(native, fullgraph=True), inputs), step(plain, inputs))
    assert "vote_products" in launches


@pytest.mark.slow
def test_an_exported_program_runs_and_trains(rule):
    native, plain = rule.twins()
    axes = {0: torch.export.Dim("batch")}
    torch.export.save(
        torch.export.export(native, native.sample(7), dynamic_shapes=[axes, axes]), file := io.BytesIO()
    )
    model = torch.export.load(io.BytesIO(file.getvalue())).module()
    parameters = [model.get_parameter(name) for name, _ in plain.named_parameters()]
    for batch in (1, 40):
        inputs = native.sample(batch)
        assert_same(step(model, inputs, parameters), step(plain, inputs))


@pytest.mark.slow
def test_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    native, _ = PoseRule.twins(torch.float32)
    u, input_mask = native.sample()
    torch.onnx.export(native.eval(), (u, input_mask), tmp_path / "rule.onnx", verbose=False)
    session = runtime.InferenceSession(tmp_path / "rule.onnx", providers=["CPUExecutionProvider"])
    outputs = session.run(None, {"u": u.numpy(), "input_mask": input_mask.numpy()})
    assert_same([torch.from_numpy(output) for output in outputs], native(u, input_mask))


def test_symbolic_trace():
    native, plain = Rule.twins()
    inputs = native.sample()
    assert_same(step(torch.fx.symbolic_trace(native), inputs), step(plain, inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(rule, dtype):
    native, plain = rule.twins(torch.float32)
    inputs = native.sample()
    with torch.autocast("cpu", dtype):
        results, expected = step(native, inputs), step(plain, inputs)
    assert results[0].dtype == dtype
    assert_near(results, expected, 4 * torch.finfo(dtype).eps)


TRANSFORMS = {
    "vmap": lambda loss, p, x: vmap(loss, (None, 0))(p, x),
    "vmap-grad": lambda loss, p, x: vmap(grad(loss), (None, 0))(p, x),
    "grad-vmap": lambda loss, p, x: grad(lambda p: vmap(loss, (None, 0))(p, x).square().sum())(p),
    "ensemble": lambda loss, p, x: vmap(grad(loss), (0, None))(
        {k: torch.stack([t, t.cos()]) for k, t in p.items()}, x
    ),
    "jacrev-grad": lambda loss, p, x: jacrev(grad(lambda u: loss(p, (u, x[1][0]))))(x[0][0]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(rule, name):
    native, plain = rule.twins()
    inputs = tuple(tensor.unflatten(0, (2, 2)) for tensor in native.sample(4))

    def transformed(model):
        parameters = {key: parameter.detach() for key, parameter in model.named_parameters()}
        return TRANSFORMS[name](lambda p, x: loss_of(functional_call(model, p, x)), parameters, inputs)

    assert_same(transformed(native), transformed(plain))


def test_fourth_derivatives(rule):
    native, plain = rule.twins()
    u, input_mask = native.sample(2)

    def fourth(model):
        leaves = [u.clone().requires_grad_(), *model.parameters()]
        results = model(leaves[0], input_mask)
        for _ in range(4):
            results = torch.autograd.grad(
                sum(r.mul(0.1).sin().sum() for r in results), leaves, create_graph=True
            )
        return results

    assert_near(fourth(native), fourth(plain), 1e-6)


def test_forward_mode_says_that_it_uses_the_reference():
    native, plain = Rule.twins()
    u, input_mask = native.sample()
    with pytest.warns(SlowPathWarning, match="forward-mode"):
        assert_same(
            *[torch.func.jvp(lambda u, m=m: m(u, input_mask), (u,), (u.cos(),)) for m in (native, plain)]
        )


class LargestTensor(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        sizes = [result.numel() for result in tree_leaves(results) if isinstance(result, torch.Tensor)]
        self.numbers = max([self.numbers, *sizes])
        return results


@pytest.mark.parametrize("options", [{}, {"batch_mean": True}, {"activation": torch.tanh}])
@pytest.mark.parametrize("matrices", [(40, 6), (1, 6)], ids=str)
def test_a_gradient_penalty_makes_no_votes(matrices, options):
    u, weight = torch.randn(32, 40, 4, requires_grad=True), torch.randn(*matrices, 16, 4, requires_grad=True)
    largest = {}
    for backend in ("native", "reference"):
        with LargestTensor() as mode:
            v = dynamic_routing(u, weight, **options, backend=backend)
            torch.autograd.grad(v.square().sum(), u, create_graph=True)[0].square().sum().backward()
        largest[backend] = mode.numbers / (32 * 40 * 6 * 16)
    assert largest["native"] < 0.5 and largest["reference"] == 1


U, WEIGHT = torch.ones(2, 5, 4), torch.ones(5, 3, 2, 4)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    ("function", "arguments", "options", "message"),
    [
        (vote_transform, (U, WEIGHT, torch.ones(2, 5, 4)), {}, r"c must broadcast to .* \[2, 5, 3\]"),
        (vote_transform, (U, WEIGHT, 0.5), {}, "c must be a tensor"),
        (vote_transform, (U, WEIGHT, torch.ones(3).double()), {}, "c is torch.float64"),
        (vote_transform, (U, WEIGHT, torch.ones(3)), {"matrix_pose": True}, "P² = 4"),
        (agreement, (U, WEIGHT, torch.ones(2, 3, 1)), {}, r"x must have shape .* \[2, 3, 2\]"),
        (agreement, (U, WEIGHT[1:], torch.ones(2, 3, 2)), {}, "I = 5"),
        (squared_vote_lengths, (U.long(), WEIGHT), {}, "u must be float32"),
        (softmax_coupling, (torch.ones(3),), {}, r"logits must have shape \[..., I, J\]"),
        (softmax_coupling, (U,), {"input_mask": torch.ones(2, 4).bool()}, "input_mask must have shape"),
        (softmax_coupling, (U,), {"softmax_over": "batch"}, "softmax_over"),
        (dynamic_routing, (U, WEIGHT), {"activation": torch.sum}, r"activation must return .* \[2, 3, 2\]"),
        (dynamic_routing, (U, WEIGHT), {"batch_mean": "yes"}, "batch_mean"),
        (dynamic_routing, (U, WEIGHT, 2**31), {}, "iterations must be at most 1,000,000"),
    ],
)
def test_a_wrong_argument_is_named(backend, function, arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(*arguments, **options, backend=backend)
