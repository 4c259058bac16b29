"""The operators' own checks, for callers that pass the public functions by, such as an exported program.

They ask only what the kernels need to stay inside their tensors.
"""

import torch
from torch import Tensor

from hcapsnet_ext.native.calls import VOTE_GRADIENTS, Routing
from hcapsnet_ext.paths import size_obstacle
from hcapsnet_ext.precision import HALF_DTYPES
from hcapsnet_ext.validation import ACTIVATIONS, check_choice

# The kernels convert freely among the types of one arithmetic.
_SINGLE, _DOUBLE, _BOOL = (torch.float32, *HALF_DTYPES), (torch.float64,), (torch.bool,)


def check_tensors(
    call: Routing,
    state: Tensor | None = None,
    grad_v: Tensor | None = None,
    grad_coupling: Tensor | None = None,
) -> None:
    """Check shapes, dtypes and devices. Sizes may be symbolic."""
    u, weight, bias, logits, input_mask, output_mask = call[:6]
    if u.dim() != (4 if weight is None else 3) or (weight is not None and weight.dim() != 4):
        raise ValueError("expected u [B, I, D] with a weight of four axes, or votes [B, I, J, E] without one")
    if logits is not None and logits.dim() != 3:
        raise ValueError(f"logits must have shape [B, I, J], got {list(logits.shape)}")
    batch, inputs, outputs, in_dim, out_dim = call.sizes()
    floats, device = _DOUBLE if u.dtype == torch.float64 else _SINGLE, u.device
    if u.dtype not in floats or call.dtype not in floats:
        raise TypeError(f"u is {u.dtype}, which cannot be routed to {call.dtype}")
    if weight is not None:
        rows, columns = weight.shape[:2]
        matrices = (inputs, outputs) if rows != 1 else (1, 1 if columns == 1 else outputs)
        _expect("weight", weight, (*matrices, out_dim, in_dim), floats, device)
    if state is not None:
        _expect("state", state, (state.numel(),), floats[:1], device)
    for name, tensor, shape, dtypes in (
        ("bias", bias, (outputs, out_dim), floats),
        ("logits", logits, (batch, inputs, outputs), floats),
        ("input_mask", input_mask, (batch, inputs), _BOOL),
        ("output_mask", output_mask, (batch, outputs), _BOOL),
        ("grad_v", grad_v, (batch, outputs, out_dim), floats),
        ("grad_coupling", grad_coupling, (batch, inputs, outputs), floats),
    ):
        if tensor is not None:
            _expect(name, tensor, shape, dtypes, device)


def check_forward(call: Routing) -> None:
    check_tensors(call)
    _check_scalars(call)


def check_backward(call: Routing, state: Tensor, grad_v: Tensor, grad_coupling: Tensor | None) -> None:
    check_tensors(call, state, grad_v, grad_coupling)
    _check_scalars(call)
    if grad_coupling is not None and not call.return_coupling:
        raise ValueError("grad_coupling needs return_coupling")
    if state.numel() not in (0, call.state_size(), call.state_size(VOTE_GRADIENTS)):
        raise ValueError("state must be empty, or come from a forward pass with the same arguments")


def check_squash(s: Tensor, grad_v: Tensor | None, activation: str) -> None:
    floats = _DOUBLE if s.dtype == torch.float64 else _SINGLE
    if s.dtype not in floats:
        raise TypeError(f"s must be float32, bfloat16, float16 or float64, got {s.dtype}")
    if s.dim() == 0:
        raise ValueError("s must have at least one axis")
    check_choice("activation", activation, ACTIVATIONS)
    if grad_v is not None:
        _expect("grad_v", grad_v, s.shape, floats, s.device)


def _check_scalars(call: Routing) -> None:
    _, inputs, outputs, in_dim, out_dim = call.sizes()
    if min(inputs, outputs, in_dim, out_dim, call.iterations) < 1:
        raise ValueError("I, J, D, E and iterations must all be at least 1")
    if obstacle := size_obstacle(inputs, outputs, in_dim, out_dim):
        raise ValueError(obstacle)
    check_choice("softmax_over", call.softmax_over, ("outputs", "inputs"))
    check_choice("activation", call.activation, (*ACTIVATIONS, None))


def _expect(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")
