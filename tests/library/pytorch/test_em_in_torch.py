"""EM routing's functions and layers under autograd, torch.func, autocast, the compiler and export."""

import copy
import io
import pickle
import warnings
from functools import partial

import pytest
import torch
from small_models import (
    ClassEM,
    ConvEM,
    DenseEM,
    MatrixNetwork,
    assert_falls_back_once,
    assert_near,
    assert_same,
    loss_of,
    step,
)
from test_blocks_in_torch import TRANSFORMS
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from hcapsnet_ext import SlowPathWarning, em_routing


@pytest.fixture(params=[DenseEM, ConvEM, ClassEM], ids=lambda kind: kind.__name__)
def kind(request):
    return request.param


def test_training_runs_the_kernels_and_inference_agrees(kind, launches):
    native, plain = kind.twins()
    inputs = native.sample()
    results = step(native, inputs)
    assert launches == ["forward", "backward"]
    assert_same(results, step(plain, inputs))
    with torch.inference_mode():
        torch.testing.assert_close(list(native(*inputs)), results[:2], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [DenseEM, MatrixNetwork])
def test_one_compiled_graph_serves_every_batch(kind):
    native, plain = kind.twins()
    model = torch.compile(native, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in (7, 2, 33):
            inputs = native.sample(batch)
            assert_same(step(model, inputs, native.parameters()), step(plain, inputs))


@pytest.mark.slow
def test_inductor(launches):
    native, plain = ConvEM.twins(torch.float32)
    inputs = native.sample()
    assert_same(step(torch.compile(native, fullgraph=True), inputs), step(plain, inputs))
    assert launches == ["forward", "backward"]


def test_an_exported_program_runs_and_trains(kind):
    native, plain = kind.twins()
    axes = {0: torch.export.Dim("batch")}
    torch.export.save(
        torch.export.export(native, native.sample(7), dynamic_shapes=[axes, axes]), file := io.BytesIO()
    )
    model = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert "hcapsnet.em_route" in model.code
    parameters = [model.get_parameter(name) for name, _ in plain.named_parameters()]
    for batch in (1, 40):
        inputs = native.sample(batch)
        assert_same(step(model, inputs, parameters), step(plain, inputs))


@pytest.mark.slow
def test_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    native, _ = MatrixNetwork.twins(torch.float32)
    (features,) = native.sample()
    torch.onnx.export(native.eval(), (features,), tmp_path / "em.onnx", verbose=False)
    session = runtime.InferenceSession(tmp_path / "em.onnx", providers=["CPUExecutionProvider"])
    outputs = session.run(None, {"features": features.numpy()})
    assert_same([torch.from_numpy(output) for output in outputs], native(features))


def saved_on_cpu(model, *inputs):
    with torch.autograd.graph.save_on_cpu():
        return model(*inputs)


WRAPPERS = {
    "fx": torch.fx.symbolic_trace,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "deepcopy": copy.deepcopy,
}
CALLERS = {
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "save_on_cpu": saved_on_cpu,
}


@pytest.mark.parametrize("kind", [DenseEM, MatrixNetwork])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_traced_or_copied_model_trains(kind, name):
    native, plain = kind.twins()
    inputs, model = native.sample(), WRAPPERS[name](native)
    parameters = [model.get_parameter(key) for key, _ in plain.named_parameters()]
    assert_same(step(model, inputs, parameters), step(plain, inputs))


@pytest.mark.parametrize("name", CALLERS)
def test_saving_memory_keeps_the_gradients(kind, name):
    native, plain = kind.twins()
    u, a = native.sample()
    loss_of(CALLERS[name](native, u.requires_grad_(), a)).backward()
    assert_same([u.grad, *(parameter.grad for parameter in native.parameters())], step(plain, (u, a))[2:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("half_inputs", [False, True])
def test_autocast(kind, dtype, half_inputs):
    native, plain = kind.twins(torch.float32)
    inputs = [tensor.to(dtype) if half_inputs else tensor for tensor in native.sample()]
    with torch.autocast("cpu", dtype):
        results, expected = step(native, inputs), step(plain, inputs)
    assert results[0].dtype == results[1].dtype == dtype
    assert_near(results, expected, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(kind, name):
    warnings.filterwarnings("ignore", ".*second derivatives of EM")
    native, plain = kind.twins()
    inputs = tuple(tensor.unflatten(0, (2, 2)) for tensor in native.sample(4))
    if name == "ensemble":
        inputs = native.sample()

    def transformed(model):
        parameters = {key: parameter.detach() for key, parameter in model.named_parameters()}
        return TRANSFORMS[name](lambda p, x: loss_of(functional_call(model, p, x)), parameters, inputs)

    assert_same(transformed(native), transformed(plain))


def test_autograd_through_vmap_of_the_activations_alone(kind):
    native, plain = kind.twins()
    u, a = native.sample()
    many = torch.stack([a, a / 2], -1)
    assert_same(
        *[step(torch.vmap(model, (None, -1)), (u, many), model.parameters()) for model in (native, plain)]
    )


def test_a_jacobian(kind):
    native, plain = kind.twins()
    inputs = native.sample(1)
    assert_same(*[torch.func.jacrev(model, (0, 1))(*inputs) for model in (native, plain)])


@pytest.mark.parametrize("kind", [DenseEM, ConvEM, ClassEM, MatrixNetwork])
def test_an_empty_batch(kind):
    native, plain = kind.twins()
    inputs = native.sample(0)
    results = step(native, inputs)
    assert len(results[0]) == 0 and not any(result.any() for result in results)
    assert_same(results, step(plain, inputs))


@pytest.mark.parametrize("batch", [(), (2, 3), (2, 0, 3)], ids=str)
def test_leading_batch_axes(batch):
    native, plain = DenseEM.twins()
    inputs = [tensor.view(*batch, *tensor.shape[1:]) for tensor in native.sample(torch.Size(batch).numel())]
    results = step(native, inputs)
    assert results[1].shape == (*batch, 3)
    assert_same(results, step(plain, inputs))


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_alone_is_used_and_changed_in_place(kind, used):
    native, plain = kind.twins()
    inputs = native.sample()
    assert_same(
        step(lambda *x: [native(*x)[used].mul_(2)], inputs, [native.layer.weight]),
        step(lambda *x: [plain(*x)[used] * 2], inputs, [plain.layer.weight]),
    )


def test_second_derivatives_say_that_they_use_the_reference(kind):
    native, plain = kind.twins()
    inputs = [tensor.requires_grad_() for tensor in native.sample()]

    def penalty_gradients(model):
        leaves = [*inputs, *model.parameters()]
        gradients = torch.autograd.grad(loss_of(model(*inputs)), leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), leaves)

    with pytest.warns(SlowPathWarning, match="second derivatives of EM routing") as said:
        assert_same(penalty_gradients(native), penalty_gradients(plain))
    assert len(said) == 1


def test_forward_mode_says_that_it_uses_the_reference(kind):
    native, plain = kind.twins()
    inputs = native.sample()
    with pytest.warns(SlowPathWarning, match="forward-mode"):
        assert_same(*[torch.func.jvp(model, inputs, inputs) for model in (native, plain)])


@pytest.mark.parametrize(("in_dim", "matrix"), [(144, (12, 12)), (129, (2, 129)), (2, (129, 2))], ids=str)
def test_large_capsules_say_that_they_use_the_reference(in_dim, matrix):
    tensors = torch.randn(2, 9, in_dim), torch.rand(2, 9), torch.randn(9, 3, *matrix), *torch.zeros(2, 3)

    def run(backend):
        return em_routing(*tensors, 1, matrix_pose=in_dim == 144, backend=backend)

    assert_same(assert_falls_back_once(run, "up to 128"), run("reference"))
