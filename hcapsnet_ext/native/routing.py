"""The routing's two operators: the whole forward loop, and the whole backward loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hcapsnet_ext import reference
from hcapsnet_ext.native import calls, operators
from hcapsnet_ext.native.calls import Routing
from hcapsnet_ext.paths import warn_once
from hcapsnet_ext.precision import without_autocast

_ARGUMENTS = (
    "Tensor u, Tensor? weight, Tensor? bias, Tensor? logits, Tensor? input_mask, Tensor? output_mask, "
    "int iterations, str softmax_over, bool mask_after_softmax, bool detach, bool leaky, str? activation, "
    "float squash_k, float eps, bool return_coupling, ScalarType dtype"
)
_COUNT, _TENSORS, _DIFFERENTIABLE = len(Routing._fields), 6, 4


def run_reference(call: Routing) -> Any:
    """The same call in plain PyTorch."""
    options = {Routing._fields[index]: call[index] for index in range(2, _COUNT - 1)}
    if call.weight is None:
        return reference.route_votes(call.u, **options)
    return reference.dynamic_routing(call.u, call.weight, **options)


def _call(arguments: Sequence[Any]) -> Routing:
    return Routing._make(arguments[:_COUNT])


def _save(ctx: Any, inputs: Sequence[Any], *tensors: Tensor | None) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:_TENSORS], *tensors)
    ctx.options = inputs[_TENSORS:_COUNT]


def _restore(ctx: Any) -> tuple[Routing, tuple[Any, ...]]:
    saved = ctx.saved_tensors
    return Routing._make((*saved[:_TENSORS], *ctx.options)), saved[_TENSORS:]


def _setup_route(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _, coupling, state = output
    _save(ctx, inputs, state)
    ctx.mark_non_differentiable(*((state,) if _call(inputs).return_coupling else (coupling, state)))


def _differentiate_route(ctx: Any, grad_v: Tensor | None, grad_coupling: Tensor | None, _: Any) -> Any:
    call, (state,) = _restore(ctx)
    if grad_v is None:
        batch, _, outputs, _, out_dim = call.sizes()
        grad_v = call.u.new_zeros((batch, outputs, out_dim), dtype=call.dtype)
    wanted = ctx.needs_input_grad[:_DIFFERENTIABLE]
    gradients = route_backward(*call, state, grad_v, grad_coupling if call.return_coupling else None, *wanted)
    chosen = [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)]
    return (*chosen, *[None] * (_COUNT + 1 - _DIFFERENTIABLE))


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
            tuple(call[index] for index in present),
            grad_outputs,
            tuple(grad_gradients[index] if ctx.wanted[index] else None for index in present),
        )
    results: list[Tensor | None] = [None] * (_COUNT + 3 + _DIFFERENTIABLE)
    for index, gradient in zip([*present, _COUNT + 1, _COUNT + 2], by_inputs + by_grad_outputs, strict=False):
        results[index] = gradient
    return tuple(results)


def _map_one_by_one(operator: Callable[..., Any], size: int, dims: Sequence[Any], arguments: Any) -> Any:
    pairs = list(zip(arguments, dims, strict=True))
    results = [
        operator(*(value if dim is None else value.select(dim, index) for value, dim in pairs))
        for index in range(size)
    ]
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), 0


def _map_route(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    operator, size = torch.ops.hcapsnet.route.default, info.batch_size
    if arguments[_COUNT] or dims[1] is not None or dims[2] is not None:
        return _map_one_by_one(operator, size, dims, arguments)
    # With one weight and no state to keep, the mapped axis is more batch.
    merged = list(arguments)
    for index in (0, 3, 4, 5):
        if merged[index] is not None:
            merged[index] = operators.mapped_first(merged[index], dims[index], size).flatten(0, 1)
    batch = operators.mapped_first(arguments[0], dims[0], size).shape[:2]
    v, coupling, state = operator(*merged)
    if _call(arguments).return_coupling:
        return (v.unflatten(0, batch), coupling.unflatten(0, batch), state), (0, 0, None)
    return (v.unflatten(0, batch), coupling, state), (0, None, None)


def _map_backward(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    return _map_one_by_one(torch.ops.hcapsnet.route_backward.default, info.batch_size, dims, arguments)


# (*Routing, keep_state) -> (v, coupling, state)
route = operators.define(
    f"route({_ARGUMENTS}, bool keep_state) -> (Tensor, Tensor, Tensor)",
    kernel=lambda *arguments: calls.route(_call(arguments), arguments[_COUNT]),
    fake=lambda *arguments: calls.empty_results(_call(arguments), arguments[_COUNT]),
    setup_context=_setup_route,
    backward=_differentiate_route,
    vmap=_map_route,
)


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    state, grad_v, grad_coupling, *wanted = arguments[_COUNT:]
    return tuple(calls.route_backward(_call(arguments), state, grad_v, grad_coupling, wanted))


route_backward = operators.define(
    f"route_backward({_ARGUMENTS}, Tensor state, Tensor grad_v, Tensor? grad_coupling, "
    "bool wants_u, bool wants_weight, bool wants_bias, bool wants_logits) -> (Tensor, Tensor, Tensor, Tensor)",
    kernel=_run_backward,
    fake=lambda *arguments: tuple(calls.empty_gradients(_call(arguments), arguments[-_DIFFERENTIABLE:])),
    setup_context=_setup_backward,
    backward=_differentiate_backward,
    vmap=_map_backward,
)
