"""torch.compile, torch.export and ONNX."""

import io

import pytest
import torch
from small_models import (
    SMALL_MODELS,
    Dense,
    DenseWithOptions,
    FeatureMaps,
    Sequences,
    Votes,
    assert_same,
    loss_of,
    one_step,
    step,
)
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

from hcapsnet_ext import RoutingCapsules, SlowPathWarning
from hcapsnet_ext.runtime.backend import MAX_CAPSULE_DIM

pytestmark = pytest.mark.slow


def compiled_once(model, backend="aot_eager"):
    """Compile with dynamic sizes; a second compilation is an error."""
    function = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)

    def run(*inputs):
        with torch._dynamo.config.patch(error_on_recompile=True):
            return function(*inputs)

    return run


@pytest.mark.parametrize("kind", [DenseWithOptions, Votes, FeatureMaps])
def test_one_graph_serves_every_batch(kind, launches):
    native, plain = kind.twins()
    model = compiled_once(native)
    for batch in (7, 2, 33, 70):
        inputs = native.sample(batch)
        assert_same(step(model, inputs, native.parameters()), step(plain, inputs))
    assert launches == 4 * one_step(kind)


def test_inductor_with_any_batch_and_length(launches):
    native, plain = Sequences.twins(torch.float32)
    model = compiled_once(native, "inductor")
    for batch, length in ((7, 6), (2, 16), (33, 50)):
        inputs = native.sample(batch, length=length)
        assert_same(step(model, inputs, native.parameters()), step(plain, inputs))
    assert launches == 3 * one_step(Sequences)


def test_compiled_inference_and_autocast(launches):
    native, _ = DenseWithOptions.twins(torch.float32)
    inputs = native.sample()
    model = torch.compile(native, backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        expected = step(native, inputs)
        torch.testing.assert_close(step(model, inputs), expected, rtol=0, atol=0)
        with torch.inference_mode():
            torch.testing.assert_close(model(*inputs), expected[:2], rtol=0, atol=0)
    assert expected[0].dtype == torch.bfloat16
    assert launches == [*2 * one_step(Dense), "forward"]


def test_compiled_checkpointing(launches):
    native, plain = Dense.twins()
    inputs = native.sample()
    model = compiled_once(lambda u: checkpoint(native, u, use_reentrant=False))
    assert_same(step(model, inputs, native.parameters()), step(plain, inputs))
    assert launches == ["forward", "forward", "backward"]


def test_a_compiled_fall_back_says_so(launches):
    layer = RoutingCapsules(2, MAX_CAPSULE_DIM + 1, 2, 2, iterations=1)
    u = torch.randn(3, 2, layer.in_dim)
    with pytest.warns(SlowPathWarning, match="capsule dimensions"), torch.no_grad():
        assert_same(compiled_once(layer)(u), layer(u))
    assert launches == []


def dynamic_batch(inputs):
    batch = Dim("batch")
    return [{0: batch} for _ in inputs]


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize(("kind", "grad_mode"), [(Dense, True), *((kind, False) for kind in SMALL_MODELS)])
def test_exported_programs_run_and_train(kind, launches, grad_mode):
    native, plain = kind.twins()
    example = native.sample(7)
    with torch.set_grad_enabled(grad_mode):
        model = reloaded(torch.export.export(native, example, dynamic_shapes=dynamic_batch(example)))
    parameters = [model.get_parameter(name) for name, _ in plain.named_parameters()]
    for batch in (1, 3, 40):
        inputs = native.sample(batch)
        assert_same(step(model, inputs, parameters), step(plain, inputs))
    assert launches.count("backward") == 3 * kind.kernel_calls


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_any_length(launches, strict):
    native, plain = Sequences.twins()
    axes = {0: Dim("batch"), 1: Dim("length")}
    program = torch.export.export(native, native.sample(7), dynamic_shapes=[axes, axes], strict=strict)
    inputs = native.sample(2, length=37)
    assert_same(program.run_decompositions({}).module()(*inputs), plain(*inputs))
    assert launches == ["forward"]


def test_torch_func_reaches_into_an_exported_program():
    native, plain = Dense.twins()
    (u,) = native.sample()
    exported = torch.export.export(native, (u,)).module()
    assert_same(*[torch.func.grad(lambda u, m=model: loss_of(m(u)))(u) for model in (exported, plain)])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_jit_trace_records_the_operator(launches):
    native, plain = Dense.twins()
    model, inputs = torch.jit.trace(native, native.sample(7)), native.sample()
    assert_same(step(model, inputs), step(plain, inputs))
    assert launches[-1] == "backward"


def test_an_exported_program_refuses_wrong_tensors():
    native, _ = Dense.twins(torch.float32)
    (u,) = native.sample()
    model = reloaded(torch.export.export(native, (u,)))
    with pytest.raises(TypeError, match=r"u is torch\.float64"):
        model(u.double())
    model.get_parameter("layer.weight").data = torch.zeros(2, 3, 2, 4)
    with pytest.raises(ValueError, match="weight must have shape"):
        model(u)


@pytest.mark.parametrize("kind", [DenseWithOptions, FeatureMaps])
def test_onnx_runs_without_this_package(kind, launches, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    native, _ = kind.twins(torch.float32)
    example, file = native.sample(7), tmp_path / "model.onnx"
    torch.onnx.export(native.eval(), example, file, dynamic_shapes=dynamic_batch(example), verbose=False)
    session = runtime.InferenceSession(file, providers=["CPUExecutionProvider"])
    for batch in (1, 9):
        inputs = native.sample(batch)
        feed = {
            given.name: tensor.numpy() for given, tensor in zip(session.get_inputs(), inputs, strict=True)
        }
        assert_same([torch.from_numpy(output) for output in session.run(None, feed)], native(*inputs))
    assert launches == ["forward"] * 2 * kind.kernel_calls
