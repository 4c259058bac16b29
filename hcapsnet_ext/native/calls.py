"""Hands tensors to the kernels as raw pointers. torch allocates everything, on the current stream.

Shapes are canonical here: u [B, I, D] with a weight [I, J, E, D] or [1, J or 1, E, D], or votes
[B, I, J, E] without one; logits [B, I, J]; masks [B, I] and [B, J]. An absent result is None.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hcapsnet_ext.native import binary
from hcapsnet_ext.precision import HALF_DTYPES

# These follow the enums in csrc/common.
_DTYPES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3, torch.bool: 0}
_ACTIVATIONS = {"squash": 0, "exponential": 1, None: 2}
_DENSE, _OUTPUT_MATRICES, _ONE_MATRIX, _VOTES = range(4)
# Which of u, weight, bias and logits have their gradient wanted.
ALL_GRADIENTS, VOTE_GRADIENTS = (True, True, True, True), (True, True, False, False)


class Routing(NamedTuple):
    """The arguments of a routing call, in the order of the operators' schemas."""

    u: Tensor
    weight: Tensor | None
    bias: Tensor | None
    logits: Tensor | None
    input_mask: Tensor | None
    output_mask: Tensor | None
    iterations: int
    softmax_over: str
    mask_after_softmax: bool
    detach: bool
    leaky: bool
    activation: str | None
    squash_k: float
    eps: float
    return_coupling: bool
    dtype: torch.dtype  # of the results

    def sizes(self) -> tuple[int, int, int, int, int]:
        """B, I, J, D and E."""
        shape = self.u.shape
        if self.weight is None:
            return shape[0], shape[1], shape[2], shape[3], shape[3]
        _, outputs, out_dim, _ = self.weight.shape
        return shape[0], shape[1], outputs if self.logits is None else self.logits.shape[2], shape[2], out_dim

    def form(self) -> int:
        if self.weight is None:
            return _VOTES
        if self.weight.shape[0] != 1:
            return _DENSE
        return _ONE_MATRIX if self.weight.shape[1] == 1 else _OUTPUT_MATRICES

    def arithmetic(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def needs_every_iteration(self, wanted: Sequence[bool]) -> bool:
        """For the wanted gradients. With detach, only a bias's and logits' come from earlier iterations."""
        return (
            not self.detach
            or (wanted[2] and self.bias is not None)
            or (wanted[3] and self.logits is not None)
        )

    def state_size(self, wanted: Sequence[bool] = ALL_GRADIENTS) -> int:
        """Room for what any backend keeps for the backward pass (History in csrc/common).

        Written here, not asked of the kernels, because torch.compile needs it for symbolic sizes.
        """
        batch, inputs, outputs, in_dim, out_dim = self.sizes()
        every_iteration = self.needs_every_iteration(wanted)
        has_prior = self.logits is not None or self.input_mask is not None or self.output_mask is not None
        planes = max(1, self.iterations - (not has_prior)) if every_iteration else 1
        if self.mask_after_softmax and self.input_mask is not None:
            planes *= 2
        capsules = (2 * self.iterations if every_iteration else 2) * outputs * _round_up(out_dim, 16)
        if self.form() == _DENSE:
            sample = capsules + inputs * (planes * outputs + _round_up(in_dim, 8))
            return _round_up(batch, 32) * sample + 256
        return batch * (capsules + planes * outputs * _round_up(inputs, 16)) + 256


def _round_up(value: int, step: int) -> int:
    return (value + step - 1) // step * step


def empty_results(
    call: Routing, keep_state: bool, wanted: Sequence[bool] = ALL_GRADIENTS
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Unwritten v, coupling and state."""
    batch, inputs, outputs, _, out_dim = call.sizes()
    new = call.u.new_empty
    return (
        new((batch, outputs, out_dim), dtype=call.dtype),
        new((batch, inputs, outputs), dtype=call.dtype) if call.return_coupling else None,
        new((call.state_size(wanted),), dtype=call.arithmetic()) if keep_state else None,
    )


def empty_gradients(call: Routing, wanted: Sequence[bool]) -> list[Tensor | None]:
    """Unwritten gradients of u, weight, bias and logits."""
    return [
        _empty_like(tensor) if is_wanted and tensor is not None else None
        for tensor, is_wanted in zip(call[:4], wanted, strict=True)
    ]


def _empty_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def route(
    call: Routing, keep_state: bool, wanted: Sequence[bool] = ALL_GRADIENTS
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    v, coupling, state = results = empty_results(call, keep_state, wanted)
    if v.numel():
        _launch_routing(call, state, {"v": v, "coupling": coupling})
    return results


def route_backward(
    call: Routing, state: Any, grad_v: Tensor, grad_coupling: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor | None]:
    grad_u, grad_weight, grad_bias, grad_logits = gradients = empty_gradients(call, wanted)
    batch, _, outputs, in_dim, out_dim = call.sizes()
    if batch == 0:
        return [None if gradient is None else gradient.zero_() for gradient in gradients]
    if state.numel() < call.state_size(wanted):  # the forward pass was exported or mapped
        state = route(call, keep_state=True, wanted=wanted)[2]
    elif state.data_ptr() % 64:  # moved by a saved-tensor hook
        state = state.clone()

    tensors = {"grad_v": grad_v, "grad_coupling": grad_coupling, "grad_u": grad_u}
    in_factors = call.form() != _DENSE
    if not in_factors:
        tensors["grad_weight"] = grad_weight
    elif grad_weight is not None:
        matrices = grad_weight.shape[1]
        rows = batch * (1 if call.detach else 2 * call.iterations - 1) * (outputs // matrices)
        tensors["weight_left"] = left = state.new_empty((rows, matrices, out_dim))
        tensors["weight_right"] = right = state.new_empty((rows, matrices, in_dim))
    if grad_bias is not None:
        tensors["grad_bias"] = bias_by_sample = state.new_empty((batch, outputs, out_dim))
    if grad_logits is not None:
        tensors["grad_logits"] = wide_logits = _widened(grad_logits, state)
    _launch_routing(call, state, tensors)

    if in_factors and grad_weight is not None:
        wide_weight = _widened(grad_weight, state)
        torch.bmm(left.permute(1, 2, 0), right.transpose(0, 1), out=wide_weight[0])  # out= escapes autocast
        if wide_weight is not grad_weight:
            grad_weight.copy_(wide_weight)
    if grad_bias is not None:
        grad_bias.copy_(bias_by_sample.sum(0))
    if grad_logits is not None and wide_logits is not grad_logits:
        grad_logits.copy_(wide_logits)
    return gradients


def _widened(gradient: Tensor, state: Tensor) -> Tensor:
    """Where to write a gradient in the type of the arithmetic: itself, if it has that type."""
    return gradient if gradient.dtype == state.dtype else state.new_empty(gradient.shape)


def squash(s: Tensor, grad_v: Tensor | None, activation: str, squash_k: float, eps: float) -> Tensor:
    """The activation over the last axis or, given grad_v, its backward."""
    result = _empty_like(s)
    if count := s.numel():
        dim = s.shape[-1]
        problem = binary.require().SquashProblem(count // dim, dim, _ACTIVATIONS[activation], squash_k, eps)
        _launch("squash", problem, s, {"s": s, "grad_v": grad_v, "result": result})
    return result


def _launch_routing(call: Routing, state: Tensor | None, tensors: dict[str, Tensor | None]) -> None:
    u, logits = call.u, call.logits
    problem = binary.require().Problem(
        call.form(),
        *call.sizes(),
        call.iterations,
        _ACTIVATIONS[call.activation],
        call.squash_k,
        call.eps,
        call.softmax_over == "inputs",
        call.mask_after_softmax,
        call.detach,
        call.leaky,
        call.return_coupling,
    )
    # torch.backends.cuda.matmul.fp32_precision, at a fraction of its cost
    if call.dtype in HALF_DTYPES or torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32":
        problem.allow_tf32 = True
    if logits is not None:
        problem.logits = (logits.data_ptr(), _DTYPES[logits.dtype])
        strides = logits.stride()
        problem.logits_sample_stride, problem.logits_input_stride, problem.logits_output_stride = strides
    if state is not None:
        problem.state_bytes = state.nbytes
        is_whole = not call.detach or state.numel() == call.state_size()
        problem.keeps_every_iteration = is_whole and call.needs_every_iteration(ALL_GRADIENTS)
    tensors.update(u=u, weight=call.weight, bias=call.bias, state=state)
    tensors.update(input_mask=call.input_mask, output_mask=call.output_mask)

    workspace = []

    def allocate(size: int) -> int:
        workspace.append(u.new_empty((size,), dtype=torch.uint8))
        return workspace[-1].data_ptr()

    _launch("route", problem, u, tensors, allocate)


def _launch(name: str, problem: Any, like: Tensor, tensors: dict[str, Tensor | None], *more: Any) -> None:
    alive = []
    for field, tensor in tensors.items():
        if tensor is not None:
            alive.append(tensor := tensor.contiguous())
            setattr(problem, field, (tensor.data_ptr(), _DTYPES[tensor.dtype]))
    binary.run(name, problem, like.get_device(), *more)
