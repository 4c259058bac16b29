"""The fused routing's two operators: the whole forward loop, and the whole backward loop."""

import functools
from typing import Any

import torch
from torch import Tensor

from hcapsnet_ext.ops.dynamic import composed, launch
from hcapsnet_ext.ops.dynamic.call import (
    DIFFERENTIABLE,
    PER_SAMPLE,
    BackwardTensors,
    Call,
    Options,
    Pass,
    Rule,
    Tensors,
    Wants,
)
from hcapsnet_ext.ops.dynamic.flops import backward_flops, forward_flops
from hcapsnet_ext.runtime.derivatives import gradient_of_backward
from hcapsnet_ext.runtime.mapping import Mapped, map_as_batch, map_one_by_one
from hcapsnet_ext.runtime.operators import Operator, is_differentiated


def pass_for_autograd(tensors: Tensors, options: Options, dtype: torch.dtype) -> Pass:
    u, weight, bias, logits, _, _ = tensors
    from_all = is_differentiated((bias, logits))  # see Call.needs_every_iteration
    return Pass(dtype, from_all or is_differentiated((u, weight)), from_all or not options.detach)


@functools.cache
def _wants(wanted: tuple[str, ...]) -> Wants:
    return Wants(*[name in wanted for name in DIFFERENTIABLE])


def _first_derivative(
    saved: Any, wanted: Any, upstream: Any, options: Options, kept: Pass
) -> dict[str, Tensor]:
    grad_v, grad_coupling = upstream
    if grad_v is None:
        batch, _, _, outputs, out_dim = Call(Tensors(*saved[:-1]), options, kept.dtype).sizes()
        grad_v = saved[0].new_zeros((*batch, outputs, out_dim), dtype=kept.dtype)
    tensors = BackwardTensors._make((*saved, grad_v, grad_coupling if options.return_coupling else None))
    return dict(zip(DIFFERENTIABLE, backward(tensors, options, kept, _wants(wanted)), strict=True))


def _second_derivative(
    saved: Any, wanted: Any, upstream: Any, options: Options, kept: Pass, wants: Wants
) -> dict[str, Tensor]:
    """By replaying the call on the building blocks."""
    *given, grad_v, grad_coupling = saved
    call = Call(Tensors(*given), options, kept.dtype)
    inputs = {name: tensor for name in DIFFERENTIABLE if (tensor := getattr(call.tensors, name)) is not None}
    pairs = zip(DIFFERENTIABLE, upstream, strict=True)
    reached = {name: grad for name, grad in pairs if grad is not None and name in wants.names()}
    grad_outputs = {"grad_v": grad_v} | ({} if grad_coupling is None else {"grad_coupling": grad_coupling})
    if not reached:
        return {}

    def replay(*varied: Tensor) -> tuple[Tensor, ...]:
        tensors = call.tensors._replace(**dict(zip(inputs, varied, strict=True)))
        v, coupling = composed.route(tensors, Rule(**options._asdict()), call.sizes(), call.dtype)
        return (v,) if grad_coupling is None else (v, coupling.expand_as(grad_coupling).to(call.dtype))

    places = [list(inputs).index(name) for name in reached]
    gradients = gradient_of_backward(
        replay, tuple(inputs.values()), places, tuple(grad_outputs.values()), tuple(reached.values())
    )
    return {
        name: grad for name, grad in zip([*inputs, *grad_outputs], gradients, strict=True) if name in wanted
    }


def _map_forward(size: int, dims: Tensors, tensors: Tensors, options: Options, kept: Pass) -> Mapped:
    # A state cannot be cut into samples, so a transform above this one gets none. One below keeps its own.
    inner, given = pass_for_autograd(tensors, options, kept.dtype), (True, options.return_coupling, False)

    def call(tensors: Tensors) -> Any:
        return forward.dispatch(tensors, options, inner)

    if dims.weight is not None or dims.bias is not None or options.batch_mean:
        return map_one_by_one(call, size, dims, tensors, given)
    return map_as_batch(call, size, dims, tensors, PER_SAMPLE, given)


def _map_backward(
    size: int, dims: BackwardTensors, tensors: BackwardTensors, options: Options, kept: Pass, wants: Wants
) -> Mapped:
    if any(dim is not None for dim in dims.of_forward()):  # so the forward pass was mapped too
        kept = kept._replace(keep_state=False)
    return map_one_by_one(
        lambda one: backward.dispatch(one, options, kept, wants), size, dims, tensors, wants
    )


def _count_backward(tensors: BackwardTensors, options: Options, kept: Pass, wants: Wants) -> int:
    call = Call(tensors.of_forward(), options, kept.dtype)
    return backward_flops(call, wants.names()) + (0 if tensors.state.numel() else forward_flops(call))


forward: Operator = Operator(
    """route(
        Tensor u, Tensor? weight, Tensor? bias, Tensor? logits, Tensor? input_mask, Tensor? output_mask,
        int iterations, str softmax_over, bool mask_after_softmax, bool detach, bool leaky, str? activation,
        float squash_k, float eps, bool return_coupling, ScalarType dtype,
        bool keep_state, bool every_iteration=True, bool batch_mean=False, bool accumulate=True,
        str build=""
    ) -> (Tensor v, Tensor coupling, Tensor state)""",
    (Tensors, Options, Pass),
    describe=launch.describe_forward,
    prepare=launch.prepare_forward,
    saves=lambda tensors, results: (*tensors, results[-1]),
    backward=_first_derivative,
    vmap=_map_forward,
    flops=lambda tensors, options, kept: forward_flops(Call(tensors, options, kept.dtype)),
)

backward: Operator = Operator(
    """route_backward(
        Tensor u, Tensor? weight, Tensor? bias, Tensor? logits, Tensor? input_mask, Tensor? output_mask,
        int iterations, str softmax_over, bool mask_after_softmax, bool detach, bool leaky, str? activation,
        float squash_k, float eps, bool return_coupling, ScalarType dtype,
        Tensor state, Tensor grad_v, Tensor? grad_coupling,
        bool wants_u, bool wants_weight, bool wants_bias, bool wants_logits,
        bool? keep_state=None, bool every_iteration=True, bool batch_mean=False, bool accumulate=True,
        str build=""
    ) -> (Tensor, Tensor, Tensor, Tensor)""",
    (BackwardTensors, Options, Pass, Wants),
    describe=launch.describe_backward,
    prepare=launch.prepare_backward,
    saves=lambda tensors, results: (*tensors[:-3], *tensors[-2:]),  # all but the state
    backward=_second_derivative,
    vmap=_map_backward,
    flops=_count_backward,
)
