"""The routing's two operators: the whole forward loop, and the whole backward loop.

An operator cannot return None, so there an absent result is an empty tensor. Given an empty state, the
backward pass runs the forward pass again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hcapsnet_ext import reference
from hcapsnet_ext.native import calls, guards, operators
from hcapsnet_ext.native.calls import Routing
from hcapsnet_ext.paths import is_exporting, warn_once
from hcapsnet_ext.precision import without_autocast

_ARGUMENTS = (
    "Tensor u, Tensor? weight, Tensor? bias, Tensor? logits, Tensor? input_mask, Tensor? output_mask, "
    "int iterations, str softmax_over, bool mask_after_softmax, bool detach, bool leaky, str? activation, "
    "float squash_k, float eps, bool return_coupling, ScalarType dtype"
)
_COUNT, _TENSORS, _DIFFERENTIABLE = len(Routing._fields), 6, 4
_PER_SAMPLE = (0, 3, 4, 5)  # u, logits and the masks


def route(call: Routing) -> tuple[Tensor, Any]:
    """Run the kernels on checked arguments. Returns v and, if the call asks for it, the coupling."""
    differentiated = _is_differentiated(call)
    if not operators.can_bypass(*_tensors(call)):
        # Exported programs mostly serve inference, and would keep a state on every call.
        exporting = is_exporting() or torch.jit.is_tracing()
        return _forward_operator(*call, differentiated and not exporting)[:2]
    if differentiated:
        return HcapsnetEagerRoute.apply(*call[:_DIFFERENTIABLE], call)
    return calls.route(call, keep_state=False)[:2]


def run_reference(call: Routing) -> Any:
    """The same call in plain PyTorch."""
    options: dict[str, Any] = {Routing._fields[index]: call[index] for index in range(2, _COUNT - 1)}
    if call.weight is None:
        return reference.route_votes(call.u, **options)
    return reference.dynamic_routing(call.u, call.weight, **options)


class HcapsnetEagerRoute(torch.autograd.Function):
    """What the operator does, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        call = arguments[-1]
        v, coupling, state = calls.route(call, keep_state=True, wanted=ctx.needs_input_grad)
        _save(ctx, call, state)
        return v, coupling

    @staticmethod
    def backward(ctx: Any, grad_v: Tensor | None, grad_coupling: Tensor | None) -> Any:
        return *_gradients(ctx, grad_v, grad_coupling), None


def _call(arguments: Sequence[Any]) -> Routing:
    return Routing._make(arguments[:_COUNT])


def _tensors(arguments: Sequence[Any]) -> Sequence[Any]:
    return arguments[:_TENSORS]


def _is_differentiated(arguments: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for tensor in arguments[:_DIFFERENTIABLE]:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _filled(call: Routing, results: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple(_nothing(call) if result is None else result for result in results)


def _nothing(call: Routing) -> Tensor:
    return call.u.new_empty((0,), dtype=call.arithmetic())


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = _call(arguments)
    guards.check_forward(call)
    return _filled(call, calls.route(call, arguments[_COUNT]))


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = _call(arguments)
    guards.check_tensors(call)
    return _filled(call, calls.empty_results(call, arguments[_COUNT]))


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    call = _call(arguments)
    state, grad_v, grad_coupling, *wanted = arguments[_COUNT:]
    guards.check_backward(call, state, grad_v, grad_coupling)
    return _filled(call, calls.route_backward(call, state, grad_v, grad_coupling, wanted))


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    call = _call(arguments)
    state, grad_v, grad_coupling, *wanted = arguments[_COUNT:]
    guards.check_tensors(call, state, grad_v, grad_coupling)
    return _filled(call, calls.empty_gradients(call, wanted))


def _save(ctx: Any, inputs: Sequence[Any], *tensors: Tensor | None) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*_tensors(inputs), *tensors)
    ctx.options = inputs[_TENSORS:_COUNT]


def _restore(ctx: Any) -> tuple[Routing, tuple[Any, ...]]:
    saved = ctx.saved_tensors
    return Routing._make(saved[:_TENSORS] + ctx.options), saved[_TENSORS:]


def _setup_forward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _, coupling, state = output
    _save(ctx, inputs, state)
    ctx.mark_non_differentiable(*((state,) if _call(inputs).return_coupling else (coupling, state)))


def _gradients(ctx: Any, grad_v: Tensor | None, grad_coupling: Tensor | None) -> list[Tensor | None]:
    call, (state,) = _restore(ctx)
    if grad_v is None:
        batch, _, outputs, _, out_dim = call.sizes()
        grad_v = call.u.new_zeros((batch, outputs, out_dim), dtype=call.dtype)
    given = (state, grad_v, grad_coupling if call.return_coupling else None)
    wanted = ctx.needs_input_grad[:_DIFFERENTIABLE]
    if not torch.is_grad_enabled() and operators.can_bypass(*_tensors(call), *given):
        guards.check_backward(call, *given)  # a hook, or Module.to, may have changed what was saved
        return calls.route_backward(call, *given, wanted)
    gradients = _backward_operator(*call, *given, *wanted)
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)]


def _differentiate_forward(ctx: Any, grad_v: Tensor | None, grad_coupling: Tensor | None, _: Any) -> Any:
    return *_gradients(ctx, grad_v, grad_coupling), *[None] * (_COUNT + 1 - _DIFFERENTIABLE)


def _setup_backward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _, grad_v, grad_coupling, *ctx.wanted = inputs[_COUNT:]
    _save(ctx, inputs, grad_v, grad_coupling)


def _differentiate_backward(ctx: Any, *grad_gradients: Tensor | None) -> Any:
    warn_once("second derivatives of the routing run in plain PyTorch, which stores the votes")
    call, (grad_v, grad_coupling) = _restore(ctx)
    present = [index for index in range(_DIFFERENTIABLE) if call[index] is not None]
    names = [Routing._fields[index] for index in present]
    grad_outputs = (grad_v,) if grad_coupling is None else (grad_v, grad_coupling)

    def forward(*tensors: Tensor) -> tuple[Tensor, ...]:
        changes: dict[str, Any] = dict(zip(names, tensors, strict=True))
        results = run_reference(call._replace(return_coupling=True, **changes))
        return tuple(result.to(call.dtype) for result in results[: len(grad_outputs)])

    with without_autocast(call.u):
        by_inputs, by_grad_outputs = operators.gradient_of_backward(
            forward,
            tuple(getattr(call, name) for name in names),
            grad_outputs,
            tuple(grad_gradients[index] if ctx.wanted[index] else None for index in present),
        )
    results: list[Tensor | None] = [None] * (_COUNT + 3 + _DIFFERENTIABLE)
    for index, gradient in zip([*present, _COUNT + 1, _COUNT + 2], by_inputs + by_grad_outputs, strict=False):
        results[index] = gradient
    return tuple(results)


def _map_one_by_one(
    operator: Any, size: int, dims: Sequence[Any], arguments: Sequence[Any], count: int
) -> list[Tensor]:
    """Call the operator for each index of the mapped axis, and stack its first ``count`` results."""

    def select(value: Any, dim: int | None, index: int) -> Any:
        if dim is None:
            return value
        # An empty axis needs one call all the same, for the shapes of the results.
        return value.select(dim, index) if size else value.new_zeros(value.movedim(dim, 0).shape[1:])

    rows = [
        operator(*[select(value, dim, index) for value, dim in zip(arguments, dims, strict=True)])
        for index in range(max(size, 1))
    ]
    return [torch.stack([row[index] for row in rows])[:size] for index in range(count)]


def _map_forward(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    # A state cannot be cut into samples, so a transform above this one gets none. One below keeps its own.
    call = _call(arguments)
    keep_state, count = _is_differentiated(call), 1 + call.return_coupling
    if dims[1] is None and dims[2] is None:  # with one weight and bias, the mapped axis is more batch
        merged = list(call)
        for index in _PER_SAMPLE:
            if arguments[index] is not None:
                mapped = operators.mapped_first(arguments[index], dims[index], info.batch_size)
                batch, merged[index] = mapped.shape[:2], mapped.flatten(0, 1)
        results = [result.unflatten(0, batch) for result in _forward_operator(*merged, keep_state)[:count]]
    else:
        results = _map_one_by_one(_forward_operator, info.batch_size, dims, (*call, keep_state), count)
    if call.return_coupling:
        return (*results, _nothing(call)), (0, 0, None)
    return (*results, _nothing(call), _nothing(call)), (0, None, None)


def _map_backward(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    gradients = _map_one_by_one(_backward_operator, info.batch_size, dims, arguments, _DIFFERENTIABLE)
    return tuple(gradients), (0,) * _DIFFERENTIABLE


_forward_operator = operators.define(
    f"route({_ARGUMENTS}, bool keep_state) -> (Tensor v, Tensor coupling, Tensor state)",
    kernel=_run_forward,
    fake=_fake_forward,
    setup_context=_setup_forward,
    backward=_differentiate_forward,
    vmap=_map_forward,
)

_backward_operator = operators.define(
    f"route_backward({_ARGUMENTS}, Tensor state, Tensor grad_v, Tensor? grad_coupling, bool wants_u, "
    "bool wants_weight, bool wants_bias, bool wants_logits) -> (Tensor, Tensor, Tensor, Tensor)",
    kernel=_run_backward,
    fake=_fake_backward,
    setup_context=_setup_backward,
    backward=_differentiate_backward,
    vmap=_map_backward,
)
