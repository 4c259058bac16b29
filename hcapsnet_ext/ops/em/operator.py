"""EM routing's two operators: the whole forward loop, and the whole backward loop."""

import math
from typing import Any

from torch import Tensor

from hcapsnet_ext.ops.em import launch
from hcapsnet_ext.ops.em.call import BackwardTensors, Call, Options, Pass, Tensors, Wants, Windows
from hcapsnet_ext.runtime.backend import warn_once
from hcapsnet_ext.runtime.derivatives import gradient_of_backward
from hcapsnet_ext.runtime.mapping import Mapped, map_as_batch, map_one_by_one
from hcapsnet_ext.runtime.operators import Operator, is_differentiated
from hcapsnet_ext.runtime.precision import without_autocast
from hcapsnet_ext.runtime.tracing import is_making_a_program


def route(call: Call) -> tuple[Tensor, ...]:
    """v and act."""
    # Exported programs mostly serve inference, and would keep a state on every call.
    kept = Pass(is_differentiated(call.tensors) and not is_making_a_program())
    return forward(call.tensors, call.options, call.windows, kept)


def _first_derivative(
    saved: Any, wanted: Any, upstream: Any, options: Options, windows: Windows, kept: Pass
) -> dict[str, Tensor]:
    grad_v, grad_act = upstream
    if grad_v is None or grad_act is None:
        call = Call(Tensors(*saved[:-1]), options, windows)
        shape, zeros = call.output_shape(), call.tensors.u.new_zeros
        grad_v = zeros((*shape, call.components())) if grad_v is None else grad_v
        grad_act = zeros(shape) if grad_act is None else grad_act
    tensors = BackwardTensors._make((*saved, grad_v, grad_act))
    return dict(
        zip(Tensors._fields, backward(tensors, options, windows, kept, Wants(" ".join(wanted))), strict=True)
    )


def _second_derivative(
    saved: Any, wanted: Any, upstream: Any, options: Options, windows: Windows, kept: Pass, wants: Wants
) -> dict[str, Tensor]:
    warn_once("second derivatives of EM routing run in plain PyTorch, which stores the votes")
    *tensors, grad_v, grad_act = saved
    names = wants.wanted.split()
    reached = {
        at: grad for at, grad in enumerate(upstream) if grad is not None and Tensors._fields[at] in names
    }
    if not reached:
        return {}

    def replay(*varied: Any) -> tuple[Tensor, ...]:
        return Call(Tensors(*varied), options, windows).by_reference()

    with without_autocast(tensors[0]):
        gradients = gradient_of_backward(
            replay, tuple(tensors), list(reached), (grad_v, grad_act), tuple(reached.values())
        )
    return dict(zip((*Tensors._fields, "grad_v", "grad_act"), gradients, strict=True))


def _map_forward(
    size: int, dims: Tensors, tensors: Tensors, options: Options, windows: Windows, _: Pass
) -> Mapped:
    # A state cannot be cut into samples, so a transform above this one gets none. One below keeps its own.
    inner, given = Pass(is_differentiated(tensors)), (True, True, False)

    def call(tensors: Tensors) -> Any:
        return forward.dispatch(tensors, options, windows, inner)

    if any(dim is not None for dim in (dims.weight, dims.beta_u, dims.beta_a)):
        return map_one_by_one(call, size, dims, tensors, given)
    return map_as_batch(call, size, dims, tensors, ("u", "a"), given)


def _map_backward(
    size: int,
    dims: BackwardTensors,
    tensors: BackwardTensors,
    options: Options,
    windows: Windows,
    kept: Pass,
    wants: Wants,
) -> Mapped:
    if any(dim is not None for dim in dims.of_forward()):  # so the forward pass was mapped too
        kept = Pass(keep_state=False)
    given = [name in wants.wanted.split() for name in Tensors._fields]
    return map_one_by_one(
        lambda one: backward.dispatch(one, options, windows, kept, wants), size, dims, tensors, given
    )


def _sweep_flops(call: Call, sweeps: int) -> int:
    """Each sweep forms the votes, and takes about two multiply-adds for each of their components."""
    components = math.prod(call.output_shape()) * call.window_inputs() * call.components()
    return sweeps * 2 * components * (call.tensors.weight.shape[3] + 2)


def _count_forward(tensors: Tensors, options: Options, windows: Windows, _: Pass) -> int:
    return _sweep_flops(Call(tensors, options, windows), 2 * options.iterations - 1)


def _count_backward(
    tensors: BackwardTensors, options: Options, windows: Windows, kept: Pass, wants: Wants
) -> int:
    call, wanted = Call(tensors.of_forward(), options, windows), wants.wanted.split()
    products = ("u" in wanted) + ("weight" in wanted)
    sweeps = 2 * (options.iterations - 1) + ("a" in wanted) + bool(products) + products
    return _sweep_flops(call, sweeps) + (0 if kept.keep_state else _count_forward(*call, kept))


forward: Operator = Operator(
    """em_route(
        Tensor u, Tensor a, Tensor weight, Tensor beta_u, Tensor beta_a,
        int iterations, bool matrix_pose, str variant, float inverse_temperature, float variance_floor,
        int kernel_rows, int kernel_columns, int row_stride, int column_stride, bool add_coordinates,
        bool keep_state, str build=""
    ) -> (Tensor v, Tensor act, Tensor state)""",
    (Tensors, Options, Windows, Pass),
    describe=launch.describe_forward,
    prepare=launch.prepare_forward,
    saves=lambda tensors, results: (*tensors, results[-1]),
    backward=_first_derivative,
    vmap=_map_forward,
    flops=_count_forward,
)

backward: Operator = Operator(
    """em_route_backward(
        Tensor u, Tensor a, Tensor weight, Tensor beta_u, Tensor beta_a,
        int iterations, bool matrix_pose, str variant, float inverse_temperature, float variance_floor,
        int kernel_rows, int kernel_columns, int row_stride, int column_stride, bool add_coordinates,
        bool keep_state, Tensor state, Tensor grad_v, Tensor grad_act, str wanted, str build=""
    ) -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    (BackwardTensors, Options, Windows, Pass, Wants),
    describe=launch.describe_backward,
    prepare=launch.prepare_backward,
    saves=lambda tensors, results: (*tensors[:-3], *tensors[-2:]),  # all but the state
    backward=_second_derivative,
    vmap=_map_backward,
    flops=_count_backward,
)
