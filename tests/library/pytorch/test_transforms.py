"""torch.func, and forward-mode derivatives."""

import pytest
import torch
from small_models import (
    Dense,
    DenseWithOptions,
    FeatureMaps,
    Squash,
    assert_same,
    loss_of,
    step,
)
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacrev, jvp, vmap

from hcapsnet_ext import SlowPathWarning


def as_functions(model):
    """The model's outputs and loss as functions of (parameters, inputs), and its parameters."""

    def outputs(parameters, inputs):
        return functional_call(model, parameters, inputs)

    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return outputs, lambda *arguments: loss_of(outputs(*arguments)), parameters


def in_pairs(inputs):
    """Four samples as two batches of two, with the mapped axis second."""
    return tuple(tensor.unflatten(0, (2, 2)) for tensor in inputs)


def ensemble(parameters):
    return {name: torch.stack([tensor, tensor.cos()]) for name, tensor in parameters.items()}


def grad_of_vmap(outputs, loss, parameters, inputs):
    return grad(lambda p: vmap(loss, (None, 1))(p, in_pairs(inputs)).square().sum())(parameters)


def grad_of_ensemble(outputs, loss, parameters, inputs):
    return grad(lambda p: vmap(loss, (0, None))(p, inputs).square().sum())(ensemble(parameters))


TRANSFORMS = {
    "grad": lambda outputs, loss, p, x: grad(loss)(p, x),
    "vmap": lambda outputs, loss, p, x: vmap(outputs, (None, 1))(p, in_pairs(x)),
    "vmap-vmap": lambda outputs, loss, p, x: vmap(vmap(outputs, (None, 1)), (0, None))(
        ensemble(p), in_pairs(x)
    ),
    "vmap-grad": lambda outputs, loss, p, x: vmap(grad(loss), (None, 1))(p, in_pairs(x)),
    "ensemble-grad": lambda outputs, loss, p, x: vmap(grad(loss), (0, None))(ensemble(p), x),
    "grad-vmap": grad_of_vmap,
    "grad-ensemble": grad_of_ensemble,
    "jacrev": lambda outputs, loss, p, x: jacrev(lambda p: outputs(p, x)[0].flatten()[:3])(p),
}


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(kind, launches, name):
    native, plain = kind.twins()
    inputs, transform = native.sample(4), TRANSFORMS[name]
    assert_same(transform(*as_functions(native), inputs), transform(*as_functions(plain), inputs))
    assert set(launches) == ({"forward"} if name in ("vmap", "vmap-vmap") else {"forward", "backward"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((DenseWithOptions, name) for name in ("grad", "vmap", "grad-vmap", "jacrev")),
        (FeatureMaps, "vmap-grad"),
    ],
)
def test_compiled_transforms(kind, launches, name):
    native, plain = kind.twins()
    inputs, transform = native.sample(4), TRANSFORMS[name]
    assert_same(compiled(transform)(*as_functions(native), inputs), transform(*as_functions(plain), inputs))
    assert set(launches) == ({"forward"} if name == "vmap" else {"forward", "backward"})


def test_mapping_inputs_is_one_launch_that_autograd_sees_through(launches):
    native, plain = DenseWithOptions.twins()
    inputs = native.sample(4)
    assert_same(step(vmap(native), inputs, native.parameters()), step(plain, inputs))
    assert launches == ["forward", "backward"]


def test_mapping_only_a_mask():
    native, plain = DenseWithOptions.twins()
    u, input_mask, output_mask = native.sample()
    inputs = (u, torch.stack([input_mask, ~input_mask]), output_mask)
    assert_same(
        *[step(vmap(model, (None, 0, None)), inputs, model.parameters()) for model in (native, plain)]
    )


def test_mapping_an_empty_axis(kind):
    native, _ = kind.twins()
    outputs, _, parameters = as_functions(native)
    nothing = tuple(tensor[None][:0] for tensor in native.sample())
    gradients = vmap(grad(lambda p, x: outputs(p, x)[0].sum()), (None, 0))(parameters, nothing)
    assert [g.shape for g in gradients.values()] == [(0, *p.shape) for p in parameters.values()]


def input_loss(model, inputs):
    return lambda first: loss_of(model(first, *inputs[1:]))


def test_reverse_over_reverse(kind, launches):
    native, plain = kind.twins()
    inputs = native.sample(1)
    assert_same(*[jacrev(grad(input_loss(model, inputs)))(inputs[0]) for model in (native, plain)])
    assert set(launches) >= {"forward", "backward"}


@pytest.mark.slow
def test_compiled_reverse_over_reverse(launches):
    def curvature(model, u):
        return grad(lambda u: grad(input_loss(model, [u]))(u).square().sum())(u)

    native, plain = Squash.twins()
    (u,) = native.sample()
    assert_same(compiled(curvature)(native, u), curvature(plain, u))
    assert set(launches) == {"forward", "backward"}


@pytest.mark.slow
def test_hessian_uses_the_reference(kind, launches):
    native, plain = kind.twins()
    inputs = native.sample(1)
    with pytest.warns(SlowPathWarning, match="forward-mode"):
        assert_same(*[hessian(input_loss(model, inputs))(inputs[0]) for model in (native, plain)])
    assert launches == []


@pytest.mark.slow
def test_compiled_hessian():
    native, plain = Squash.twins()
    (u,) = native.sample(1)
    with pytest.warns(SlowPathWarning, match="forward-mode"):
        result = compiled(hessian(input_loss(native, [u])))(u)
    assert_same(result, hessian(input_loss(plain, [u]))(u))


def test_jvp_agrees_with_the_native_gradient():
    native, _ = Dense.twins()
    (u,), (tangent,) = native.sample(), native.sample()
    expected = (step(native, [u])[1] * tangent).sum()
    with pytest.warns(SlowPathWarning, match="forward-mode"):
        _, slope = jvp(input_loss(native, [u]), (u,), (tangent,))
    assert_same(slope, expected)


def test_dual_tensors(kind):
    native, _ = kind.twins()
    inputs, tangent = native.sample(), native.sample()[0]
    expected = (grad(input_loss(native, inputs))(inputs[0]) * tangent).sum()
    with pytest.warns(SlowPathWarning, match="forward-mode"), torch.no_grad(), forward_ad.dual_level():
        loss = input_loss(native, inputs)(forward_ad.make_dual(inputs[0], tangent))
        assert_same(forward_ad.unpack_dual(loss).tangent, expected)


def test_tangents_that_reach_an_operator_are_refused(kind):
    native, _ = kind.twins()
    v = native(*native.sample())[0]
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones_like(v), torch.ones_like(v))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            v.backward(dual)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.ops.hcapsnet.squash(dual, "squash", 1.0, 0.0)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        jvp(lambda s: torch.ops.hcapsnet.squash(s, "squash", 1.0, 0.0), (v,), (v,))
