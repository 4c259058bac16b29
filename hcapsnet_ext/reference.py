"""Dynamic routing in plain PyTorch: the definition that the native kernels are tested against.

Shapes: u [..., I, D], weight [I or 1, J or 1, E, D], votes [..., I, J, E], logits and couplings
[..., I, J], outputs [..., J, E]. Arguments are not checked here; the package's functions of the same
names, with ``backend="reference"``, check them first.
"""

import math
from typing import Any

import torch
from torch import Tensor

from hcapsnet_ext.precision import result_dtype, widen, without_autocast

__all__ = ["dynamic_routing", "route_votes", "squash"]


def dynamic_routing(
    u: Tensor,
    weight: Tensor,
    iterations: int = 3,
    *,
    input_mask: Tensor | None = None,
    mask_after_softmax: bool = False,
    return_coupling: bool = False,
    **options: Any,
) -> Any:
    """Compute the votes ``weight[i, j] @ u[..., i]`` and route them, with `route_votes`' options."""
    dtype = result_dtype(u)
    if input_mask is not None and not mask_after_softmax:
        # Masking the votes alone would let a NaN in the padding reach the weight's gradient.
        u = torch.where(input_mask[..., None], u, 0)
    # einsum would broadcast a shared I, but ONNX then infers the wrong shape.
    axes, weight = ("jed", weight[0]) if weight.shape[0] == 1 else ("ijed", weight)
    with without_autocast(u):
        v, coupling = route_votes(
            torch.einsum(f"{axes},...id->...ije", widen(weight), widen(u)),
            iterations,
            input_mask=input_mask,
            mask_after_softmax=mask_after_softmax,
            return_coupling=True,
            **options,
        )
    return (v.to(dtype), coupling.to(dtype)) if return_coupling else v.to(dtype)


def route_votes(
    votes: Tensor,
    iterations: int = 3,
    *,
    bias: Tensor | None = None,
    logits: Tensor | None = None,
    input_mask: Tensor | None = None,
    mask_after_softmax: bool = False,
    output_mask: Tensor | None = None,
    softmax_over: str = "outputs",
    detach: bool = False,
    leaky: bool = False,
    activation: str | None = "squash",
    squash_k: float = 1.0,
    eps: float = 1e-7,
    return_coupling: bool = False,
) -> Any:
    """Route votes by agreement. Returns v, or (v, last coupling) with ``return_coupling``."""
    dtype, votes = result_dtype(votes), widen(votes)
    softmax_dim = {"inputs": -2, "outputs": -1}[softmax_over]
    may_be_empty = any(given is not None for given in (logits, input_mask, output_mask))
    zeros = torch.zeros_like(votes[..., 0])
    logits = zeros if logits is None else zeros + logits
    if input_mask is not None and not mask_after_softmax:
        votes = torch.where(input_mask[..., None, None], votes, 0)
        logits = torch.where(input_mask[..., None], logits, -math.inf)
    if output_mask is not None:
        votes = torch.where(output_mask[..., None, :, None], votes, 0)
        logits = torch.where(output_mask[..., None, :], logits, -math.inf)

    for iteration in range(iterations):
        last = iteration == iterations - 1
        current_votes = votes.detach() if detach and not last else votes
        coupling = _softmax(logits, softmax_dim, leaky, may_be_empty)
        if input_mask is not None:
            coupling = torch.where(input_mask[..., None], coupling, 0)
        s = (coupling[..., None] * current_votes).sum(-3)
        if bias is not None:
            s = s + bias
        if output_mask is not None:
            s = torch.where(output_mask[..., None], s, 0)
        if last and activation is None:
            v = s
        else:
            v = squash(s, activation=activation or "squash", squash_k=squash_k, eps=eps)
        if not last:
            logits = logits + (current_votes * v[..., None, :, :]).sum(-1)
    return (v.to(dtype), coupling.to(dtype)) if return_coupling else v.to(dtype)


def squash(
    s: Tensor, dim: int = -1, *, activation: str = "squash", squash_k: float = 1.0, eps: float = 1e-7
) -> Tensor:
    """Shrink the vectors along ``dim`` to lengths below 1. The result has the dtype of ``s``."""
    wide = widen(s)
    q = (wide * wide).sum(dim, keepdim=True)
    # A zero vector takes the scale's limit, and is kept out of the formula, whose derivatives are 0 / 0.
    is_zero = q <= torch.finfo(q.dtype).tiny
    q = torch.where(is_zero, 1, q)
    length = (q + eps).sqrt()
    if activation == "exponential":
        scale = -torch.expm1(-length) / length
        limit = -math.expm1(-math.sqrt(eps)) / math.sqrt(eps) if eps > 0 else 1.0
    else:
        scale = q / (squash_k + q) / length
        limit = 1 / math.sqrt(eps) if squash_k == 0 and eps > 0 else 0.0
    return (torch.where(is_zero, limit, scale) * wide).to(s.dtype)


def _softmax(logits: Tensor, dim: int, leaky: bool, may_be_empty: bool) -> Tensor:
    """A softmax with an optional extra zero logit, which gives zeros where all logits are -inf."""
    if leaky:
        leak = torch.zeros_like(logits.narrow(dim, 0, 1))
        return torch.cat([logits, leak], dim).softmax(dim).narrow(dim, 0, logits.shape[dim])
    if not may_be_empty:
        return logits.softmax(dim)
    empty = (logits == -math.inf).all(dim, keepdim=True)
    return torch.where(empty, 0, torch.where(empty, 0, logits).softmax(dim))
