"""Argument checks. The native kernels take raw pointers, so nothing reaches them unchecked.

A wrong type or dtype is a TypeError; a wrong shape, device or value is a ValueError. No check reads a
tensor's contents, so none synchronises a GPU or breaks a compiled graph.
"""

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hcapsnet_ext.precision import FLOAT_DTYPES, HALF_DTYPES, autocast_applies

BACKENDS = ("auto", "native", "reference")
ACTIVATIONS = ("squash", "exponential")


class Sizes(NamedTuple):
    """The sizes of a routing call, with shared axes of the weight resolved."""

    batch: tuple[int, ...]
    in_capsules: int
    in_dim: int  # 0 for precomputed votes
    out_capsules: int
    out_dim: int


def check_routing(
    u: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logits: Tensor | None,
    input_mask: Tensor | None,
    output_mask: Tensor | None,
) -> Sizes:
    """Check the tensors of `dynamic_routing`."""
    _check_float("u", u)
    shape = tuple(u.shape)
    if len(shape) < 2 or shape[-2] < 1 or shape[-1] < 1:
        raise ValueError(f"u must have shape [..., I, D] with I and D at least 1, got {list(shape)}")
    in_capsules, in_dim = shape[-2:]
    _check_operand("weight", weight, "u", u)
    if weight.dim() != 4:
        raise ValueError(f"weight must have shape [I or 1, J or 1, E, D], got {list(weight.shape)}")
    weight_inputs, out_capsules, out_dim, weight_dim = weight.shape
    if (weight_inputs != 1 and weight_inputs != in_capsules) or weight_dim != in_dim:
        raise ValueError(
            f"weight must have shape [I or 1, J or 1, E, D] with I = {in_capsules} and D = {in_dim}, "
            f"since u has shape {list(shape)}, got {list(weight.shape)}"
        )
    if out_capsules < 1 or out_dim < 1:
        raise ValueError(f"weight must have J and E of at least 1, got shape {list(weight.shape)}")
    if out_capsules == 1 and isinstance(logits, Tensor) and logits.dim() > 0 and logits.shape[-1] > 1:
        out_capsules = logits.shape[-1]
    sizes = Sizes(shape[:-2], in_capsules, in_dim, out_capsules, out_dim)
    _check_extras(sizes, "u", u, bias, logits, input_mask, output_mask)
    return sizes


def check_votes(
    votes: Tensor,
    bias: Tensor | None,
    logits: Tensor | None,
    input_mask: Tensor | None,
    output_mask: Tensor | None,
) -> Sizes:
    """Check the tensors of `route_votes`."""
    _check_float("votes", votes)
    shape = tuple(votes.shape)
    if len(shape) < 3 or shape[-3] < 1 or shape[-2] < 1 or shape[-1] < 1:
        raise ValueError(f"votes must have shape [..., I, J, E] with I, J, E at least 1, got {list(shape)}")
    sizes = Sizes(shape[:-3], shape[-3], 0, shape[-2], shape[-1])
    _check_extras(sizes, "votes", votes, bias, logits, input_mask, output_mask)
    return sizes


def check_options(
    iterations: int,
    mask_after_softmax: bool,
    softmax_over: str,
    detach: bool,
    leaky: bool,
    activation: str | None,
    squash_k: float,
    eps: float,
    return_coupling: bool,
    backend: str,
) -> None:
    """Check the arguments of a routing call that are not tensors."""
    check_count("iterations", iterations)
    check_choice("softmax_over", softmax_over, ("outputs", "inputs"))
    check_choice("activation", activation, (*ACTIVATIONS, None))
    check_choice("backend", backend, BACKENDS)
    check_flag("mask_after_softmax", mask_after_softmax)
    check_flag("detach", detach)
    check_flag("leaky", leaky)
    check_flag("return_coupling", return_coupling)
    check_non_negative("squash_k", squash_k)
    check_non_negative("eps", eps)


def check_squash(s: Tensor, dim: int, activation: str, squash_k: float, eps: float, backend: str) -> None:
    """Check the arguments of `squash`."""
    _check_float("s", s)
    if not isinstance(dim, (int, Integral)):
        raise TypeError(f"dim must be an integer, got {dim!r}")
    if not -s.dim() <= dim < s.dim():
        raise ValueError(f"dim must be an axis of s, which has shape {list(s.shape)}, got {dim}")
    check_choice("activation", activation, ACTIVATIONS)
    check_choice("backend", backend, BACKENDS)
    check_non_negative("squash_k", squash_k)
    check_non_negative("eps", eps)


def check_count(name: str, value: int, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")


def check_non_negative(name: str, value: float) -> None:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool) and (isinstance(value, Tensor) or value not in (0, 1)):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")


def _check_float(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {tensor.dtype}")


def _check_device(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    if tensor.device != first.device:
        raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")


def _check_operand(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    _check_float(name, tensor)
    _check_device(name, tensor, first_name, first)
    dtype = tensor.dtype
    if dtype == first.dtype or (dtype == torch.float32 and first.dtype in HALF_DTYPES):
        return
    if dtype == torch.float64 or not autocast_applies(first):
        raise TypeError(f"{name} is {dtype}, but {first_name} is {first.dtype}")


def _broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    if len(shape) > len(target):
        return False
    return all(shape[-axis] == 1 or shape[-axis] == target[-axis] for axis in range(1, len(shape) + 1))


def _check_mask(name: str, mask: Tensor, target: tuple[int, ...], first_name: str, first: Tensor) -> None:
    check_tensor(name, mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"{name} must be a bool tensor (True keeps a capsule), got {mask.dtype}")
    _check_device(name, mask, first_name, first)
    if mask.dim() == 0 or mask.shape[-1] != target[-1] or not _broadcasts(mask.shape, target):
        raise ValueError(
            f"{name} must have shape {list(target)}, or broadcast to it over the batch, "
            f"got {list(mask.shape)}"
        )


def _check_extras(
    sizes: Sizes,
    first_name: str,
    first: Tensor,
    bias: Tensor | None,
    logits: Tensor | None,
    input_mask: Tensor | None,
    output_mask: Tensor | None,
) -> None:
    batch, in_capsules, _, out_capsules, out_dim = sizes
    if bias is not None:
        _check_operand("bias", bias, first_name, first)
        if bias.shape != (out_capsules, out_dim):
            raise ValueError(f"bias must have shape [{out_capsules}, {out_dim}], got {list(bias.shape)}")
    if logits is not None:
        _check_operand("logits", logits, first_name, first)
        target = (*batch, in_capsules, out_capsules)
        if not _broadcasts(logits.shape, target):
            raise ValueError(
                f"logits must broadcast to [..., I, J] = {list(target)}, got {list(logits.shape)}"
            )
    if input_mask is not None:
        _check_mask("input_mask", input_mask, (*batch, in_capsules), first_name, first)
    if output_mask is not None:
        _check_mask("output_mask", output_mask, (*batch, out_capsules), first_name, first)
