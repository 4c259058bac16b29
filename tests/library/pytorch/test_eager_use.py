"""Autograd, autocast, checkpointing, copies and threads, without a compiler."""

import copy
import io
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from small_models import (
    Dense,
    Squash,
    assert_near,
    assert_same,
    loss_of,
    one_step,
    step,
)
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from hcapsnet_ext import dynamic_routing, squash


@pytest.mark.parametrize("batch", [0, 1, 3])
def test_a_training_step(kind, launches, batch):
    native, plain = kind.twins()
    inputs = native.sample(batch)
    assert_same(step(native, inputs), step(plain, inputs))
    assert launches == (one_step(kind) if batch else [])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(kind, launches, mode):
    native, plain = kind.twins()
    with mode():
        inputs = native.sample()
        assert_same(native(*inputs), plain(*inputs))
    assert launches == ["forward"] * kind.kernel_calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("half_input", [False, True])
def test_autocast(kind, launches, dtype, half_input):
    native, plain = kind.twins(torch.float32)
    first, *others = native.sample()
    inputs = (first.to(dtype) if half_input else first, *others)
    with torch.autocast("cpu", dtype):
        results, expected = step(native, inputs), step(plain, inputs)
    assert results[0].dtype == (torch.float32 if kind is Squash else dtype)
    assert launches == one_step(kind)
    assert_near(results, expected, 4 * torch.finfo(dtype).eps)


def test_autocast_leaves_float64_alone(kind):
    native, plain = kind.twins()
    inputs = native.sample()
    with torch.autocast("cpu", torch.bfloat16):
        results = step(native, inputs)
    assert_same(results, step(plain, inputs))


def keep_routing(_, operator, *args, **kwargs):
    kept = operator is torch.ops.hcapsnet.route.default
    return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(kind, launches, reentrant):
    native, plain = kind.twins()
    first, *others = inputs = native.sample()
    leaf = first.clone().requires_grad_()
    outputs = checkpoint(native, leaf, *others, use_reentrant=reentrant)
    loss_of(outputs).backward()
    assert_same([*outputs, leaf.grad, *(p.grad for p in native.parameters())], step(plain, inputs))
    assert launches == ["forward"] * kind.kernel_calls + one_step(kind)


def test_selective_checkpointing_can_keep_the_routing(launches):
    native, plain = Dense.twins()
    inputs = native.sample()
    contexts = partial(create_selective_checkpoint_contexts, keep_routing)
    model = partial(checkpoint, native, use_reentrant=False, context_fn=contexts)
    assert_same(step(model, inputs, native.parameters()), step(plain, inputs))
    assert launches == one_step(Dense)


def test_saved_tensors_may_move(kind, launches):
    def misaligned_copy(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    native, plain = kind.twins()
    inputs = native.sample()
    with saved_tensors_hooks(lambda tensor: tensor.detach().clone(), misaligned_copy):
        results = step(native, inputs)
    assert_same(results, step(plain, inputs))
    assert launches == one_step(kind)


def test_a_layer_converted_between_the_passes_is_refused():
    native, _ = Dense.twins()
    (v,) = native(*native.sample())
    native.float()
    with pytest.raises(TypeError, match=r"weight must be torch\.float64"):
        v.sum().backward()


def test_backward_twice(kind):
    native, plain = kind.twins()
    inputs = native.sample()
    loss = loss_of(native(*inputs))
    expected = torch.autograd.grad(loss_of(plain(*inputs)), list(plain.parameters()))
    for retain in (True, False):
        assert_same(torch.autograd.grad(loss, list(native.parameters()), retain_graph=retain), expected)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_each_output_alone_has_its_gradient(kind):
    native, plain = kind.twins()
    inputs = native.sample()
    for output, expected in zip(native(*inputs), plain(*inputs), strict=True):
        gradients = [
            torch.autograd.grad(loss_of([y]), list(m.parameters()), retain_graph=True, materialize_grads=True)
            for y, m in ((output, native), (expected, plain))
        ]
        assert_same(*gradients)


def test_results_may_change_in_place(kind):
    native, plain = kind.twins()
    inputs = native.sample()
    assert_same(
        step(lambda *x: [output.mul_(2) for output in native(*x)], inputs, native.parameters()),
        step(lambda *x: [output * 2 for output in plain(*x)], inputs, plain.parameters()),
    )


@pytest.mark.parametrize("changed", ["u", "weight", "bias", "logits", "input_mask", "output_mask", "s"])
def test_inputs_changed_in_place_are_noticed(changed):
    shapes = {"u": (2, 5, 4), "weight": (5, 3, 2, 4), "bias": (3, 2), "logits": (5, 3)}
    tensors = {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}
    tensors.update(input_mask=torch.ones(2, 5).bool(), output_mask=torch.ones(3).bool())
    s = torch.randn(3, 2, requires_grad=True)
    loss = dynamic_routing(**tensors).sum() + squash(s).sum()
    tensors.get(changed, s).detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def penalised(model, inputs, run=None):
    """The gradients of a loss with a gradient penalty."""
    leaves = [inputs[0].clone().requires_grad_(), *model.parameters()]
    loss = loss_of((run or model)(leaves[0], *inputs[1:]))
    gradients = torch.autograd.grad(loss, leaves, create_graph=True)
    return torch.autograd.grad(loss + sum(gradient.square().sum() for gradient in gradients), leaves)


def test_a_gradient_penalty(kind, launches):
    native, plain = kind.twins()
    inputs = native.sample()
    assert_same(penalised(native, inputs), penalised(plain, inputs))
    assert launches[: 2 * kind.kernel_calls] == one_step(kind)


def test_a_gradient_penalty_with_checkpoints_and_hooks(kind):
    native, plain = kind.twins()
    inputs = native.sample()
    with save_on_cpu():
        results = penalised(native, inputs, partial(checkpoint, native, use_reentrant=False))
    assert_same(results, penalised(plain, inputs))


def test_gradgradcheck():
    def route(u, weight, bias, logits):
        options = {"input_mask": torch.tensor([True, False, True]), "leaky": True, "return_coupling": True}
        return dynamic_routing(squash(u), weight, 2, bias=bias, logits=logits, **options, backend="native")

    shapes = [(2, 3, 2), (3, 2, 2, 2), (2, 2), (3, 2)]
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(route, tensors, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(route, tensors, fast_mode=True)


def test_third_derivatives():
    def third(model, u):
        result = loss_of(model(u))
        for _ in range(3):
            result = torch.autograd.grad(result.sum(), u, create_graph=True)[0]
        return result

    native, plain = Dense.twins()
    u = native.sample()[0].requires_grad_()
    assert_same(third(native, u), third(plain, u))


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), reloaded])
def test_copies_of_a_used_model(kind, launches, duplicate):
    native, plain = kind.twins()
    inputs = native.sample()
    step(native, inputs)
    assert_same(step(duplicate(native), inputs), step(plain, inputs))
    assert launches == 2 * one_step(kind)


@pytest.mark.slow
def test_the_meta_device(kind, launches):
    _, plain = kind.twins(torch.float32)
    inputs = plain.sample()
    expected = step(plain, inputs)
    with torch.device("meta"):
        native = kind("auto")
    outlines = step(native, [tensor.to("meta") for tensor in inputs])
    assert [(t.shape, t.dtype, t.is_meta) for t in outlines] == [(t.shape, t.dtype, True) for t in expected]
    assert launches == []
    native.to_empty(device="cpu").load_state_dict(plain.state_dict())
    assert_same(step(native, inputs), expected)


@pytest.mark.parametrize("through_operator", [False, True])
def test_numpy_scalars_as_options(launches, through_operator):
    u, weight = torch.randn(2, 5, 4), torch.randn(5, 3, 2, 4)
    flags = dict.fromkeys(["mask_after_softmax", "detach", "leaky", "return_coupling"], np.True_)
    scales = {"squash_k": np.float32(0.5), "eps": np.int64(0)}

    def run(backend):
        s = squash(u, np.int64(1), **scales, backend=backend)
        return dynamic_routing(s, weight, np.int32(2), **flags, **scales, backend=backend)

    with torch.device("cpu") if through_operator else torch.enable_grad():
        assert_same(run("auto"), run("reference"))
    assert launches == ["forward", "forward"]


def test_lazily_negated_tensors():
    u, weight = torch.randn(2, 5, 1, dtype=torch.complex128).conj().imag, torch.randn(5, 3, 2, 1).double()
    assert u.is_neg()
    assert_same(dynamic_routing(u, weight), dynamic_routing(u, weight, backend="reference"))
    assert_same(squash(u[0, :1]), squash(u[0, :1], backend="reference"))


def test_a_tensor_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    native, plain = Dense.twins()
    (u,) = native.sample()
    (v,) = native(u.as_subclass(Tagged))
    assert type(v) is Tagged
    assert_same(v, plain(u)[0])


def test_the_profiler_names_the_operators():
    native, _ = Dense.twins()
    with torch.autograd.profiler.profile() as profile:
        step(native, native.sample())
    assert {"hcapsnet::route", "hcapsnet::route_backward"} <= {
        event.name for event in profile.function_events
    }


def test_python_threads_share_a_model(kind, launches):
    native, plain = kind.twins()
    batches = [native.sample(batch) for batch in range(1, 17)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(partial(step, native), batches))
    assert_same(results, [step(plain, inputs) for inputs in batches])
    assert sorted(launches) == sorted(one_step(kind) * len(batches))


@pytest.mark.parametrize("dim", range(3))
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_squash_can_be_viewed_wherever_plain_pytorchs_can(order, dim):
    s = torch.randn(2, 8, 6).permute(order).requires_grad_()
    native, plain = squash(s, dim), squash(s, dim, backend="reference")
    assert native.is_contiguous() or native.stride() == plain.stride()
    grad = torch.randn(s.shape)
    assert_same(*[[v, *torch.autograd.grad(v, s, grad)] for v in (native, plain)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_gradient_of_broadcast_logits_is_summed_before_it_is_rounded(dtype):
    """A logit for each output is the same along a softmax over inputs, so it changes nothing."""
    u, weight = torch.randn(64, 50, 8).to(dtype), torch.randn(50, 4, 16, 8).to(dtype)
    logits = torch.randn(4).to(dtype).requires_grad_()
    dynamic_routing(u, weight, logits=logits, softmax_over="inputs").sum().backward()
    assert logits.grad.abs().max() < 1e-3
