"""Describes what the EM kernels write, and prepares their launches."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hcapsnet_ext.ops.em.call import BackwardTensors, Call, Options, Pass, Tensors, Wants, Windows
from hcapsnet_ext.ops.em.checks import check_call
from hcapsnet_ext.reference import em as definition
from hcapsnet_ext.runtime import binary
from hcapsnet_ext.runtime.backend import check_sizes
from hcapsnet_ext.runtime.operators import Blank, Results, Run, allocate, zero_results


def state_size(call: Call) -> int:
    """Room for each iteration's couplings and Gaussians (csrc/em/history.h). Sizes may be symbolic."""
    *windows, outputs = call.output_shape()
    iterations, padding = call.options.iterations, binary.require().EM_STATE_PADDING
    pitch = (outputs + padding["outputs"] - 1) // padding["outputs"] * padding["outputs"]
    couplings, gaussians = call.window_inputs() * outputs, (3 * call.components() + 3) * pitch
    return math.prod(windows) * ((iterations - 1) * couplings + iterations * gaussians) + padding["gaps"]


def describe_forward(tensors: Tensors, options: Options, windows: Windows, kept: Pass) -> list[Blank]:
    """v, act and the state."""
    call = Call(tensors, options, windows)
    check_call(call)
    shapes = (
        (*call.output_shape(), call.components()),
        call.output_shape(),
        (state_size(call) if kept.keep_state else 0,),
    )
    return [Blank(shape, tensors.u.dtype) for shape in shapes]


def prepare_forward(tensors: Tensors, options: Options, windows: Windows, kept: Pass) -> Run:
    launch = _launcher(Call(tensors, options, windows), kept.keep_state)

    def run(tensors: Any, results: Results) -> None:
        v, act, state = results
        launch(*tensors, v=v, act=act, state=state if kept.keep_state else None)

    return run if len(tensors.u) else zero_results


def describe_backward(
    tensors: BackwardTensors, options: Options, windows: Windows, kept: Pass, wants: Wants
) -> list[Blank | None]:
    check_call(Call(tensors.of_forward(), options, windows), tensors.state, tensors.grad_v, tensors.grad_act)
    named = zip(Tensors._fields, tensors.of_forward(), strict=True)
    return [Blank(x.shape, x.dtype) if name in wants.wanted.split() else None for name, x in named]


def prepare_backward(
    tensors: BackwardTensors, options: Options, windows: Windows, kept: Pass, wants: Wants
) -> Run:
    call = Call(tensors.of_forward(), options, windows)
    if not len(tensors.u):
        return zero_results
    if kept.keep_state and tensors.state.numel() != state_size(call):
        raise ValueError("state must come from a forward pass with the same arguments")
    launch, blanks = _launcher(call, keep_state=True), describe_forward(*call, Pass(keep_state=True))
    *windows_shape, outputs = call.output_shape()

    def run(tensors: Any, results: Results) -> None:
        (*given, state, grad_v, grad_act), (grad_u, grad_a, grad_weight, *grad_betas) = tensors, results
        if not kept.keep_state:
            v, act, state = allocate(blanks, grad_v)
            launch(*given, v=v, act=act, state=state)
        elif state.data_ptr() % 64:  # moved by a saved-tensor hook
            state = state.clone()
        by_window = state.new_empty(2, math.prod(windows_shape), outputs)
        launch(
            *given, state=state, grad_v=grad_v, grad_act=grad_act,
            grad_u=grad_u, grad_a=grad_a, grad_weight=grad_weight, grad_betas=by_window,
        )  # fmt: skip
        if grad_a is not None and options.variant == "yang":  # the derivative of `input_weights`
            epsilon = definition.VARIANTS["yang"].epsilon
            grad_a *= epsilon / (given[1] + epsilon).square()
        for which, gradient in enumerate(grad_betas):
            if gradient is not None:
                torch.sum(by_window[which], 0, out=gradient)

    return run


def _launcher(call: Call, keep_state: bool) -> Callable[..., None]:
    """A function of the call's five tensors, and of the kernel's others by name."""
    (batch, height, width, types), (_, outputs, out_dim, in_dim) = (
        call.tensors.a.shape,
        call.tensors.weight.shape,
    )
    options, windows, (rows, columns), components = (
        call.options,
        call.windows,
        call.kernel(),
        call.components(),
    )
    check_sizes(call.window_inputs(), outputs, call.tensors.u.shape[-1], components)
    fields = {
        "batch": batch,
        "down": (height, rows, min(windows.row_stride, height)),
        "across": (width, columns, min(windows.column_stride, width)),
        "types": types,
        "outputs": outputs,
        "rows": in_dim if options.matrix_pose else 1,
        "in_dim": in_dim,
        "out_dim": out_dim,
        "iterations": options.iterations,
        "transposed": options.matrix_pose,  # each row of a pose is a vector times Mᵀ
        "shares_positions": call.covers_map(),
        "inverse_temperature": options.inverse_temperature,
        "variance_floor": options.variance_floor,
        "cost_scale": definition.cost_scale(options.variant, call.window_inputs(), outputs),
        "first_coupling": definition.first_coupling(options.variant, outputs),
        "state_bytes": keep_state * state_size(call) * call.tensors.u.itemsize,
        **definition.VARIANTS[options.variant]._asdict(),
    }
    kernel = binary.Kernel("em_route", call.tensors.u, fields)

    def launch(u: Tensor, a: Tensor, weight: Tensor, beta_u: Tensor, beta_a: Tensor, **others: Any) -> None:
        if u.data_ptr() % 16:  # a GPU reads a row of a pose at once
            u = u.clone()
        if windows.add_coordinates:
            others["offsets"] = definition.coordinates(options.variant, rows, columns, out_dim, components, u)
        a = definition.input_weights(options.variant, a)
        kernel(u=u, a=a, weight=weight, beta_u=beta_u, beta_a=beta_a, **others)

    return launch
