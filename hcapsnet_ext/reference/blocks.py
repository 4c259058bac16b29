"""The building blocks in plain PyTorch."""

import math

import torch
from torch import Tensor

from hcapsnet_ext.runtime.checks import SOFTMAX_AXES
from hcapsnet_ext.runtime.precision import result_dtype, widen, without_autocast

SHORTEST_IN_A_COSINE = 1e-8


def stored_votes(u: Tensor, weight: Tensor, *, matrix_pose: bool = False) -> Tensor:
    """The votes [..., I, J, E], in float32 at least."""
    # einsum would broadcast a shared I, but ONNX then infers the wrong shape.
    pairs, weight = ("j", weight[0]) if weight.shape[0] == 1 else ("ij", weight)
    with without_autocast(u):
        if not matrix_pose:
            return torch.einsum(f"{pairs}ed,...id->...ije", widen(weight), widen(u))
        poses = widen(u).unflatten(-1, weight.shape[-2:])
        return torch.einsum(f"...ipr,{pairs}rq->...ijpq", poses, widen(weight)).flatten(-2)


def vote_transform(u: Tensor, weight: Tensor, c: Tensor, *, matrix_pose: bool = False) -> Tensor:
    """The sum of each output's votes, weighted by c."""
    return (c[..., None] * stored_votes(u, weight, matrix_pose=matrix_pose)).sum(-3).to(result_dtype(u))


def agreement(u: Tensor, weight: Tensor, x: Tensor, *, matrix_pose: bool = False) -> Tensor:
    """Each vote's dot product with its output's x."""
    x = x if x.dim() == 1 else x[..., None, :, :]
    return (stored_votes(u, weight, matrix_pose=matrix_pose) * x).sum(-1).to(result_dtype(u))


def squared_vote_lengths(u: Tensor, weight: Tensor, *, matrix_pose: bool = False) -> Tensor:
    """Each vote's dot product with itself."""
    votes = stored_votes(u, weight, matrix_pose=matrix_pose)
    return (votes * votes).sum(-1).to(result_dtype(u))


def softmax_coupling(
    logits: Tensor,
    *,
    input_mask: Tensor | None = None,
    output_mask: Tensor | None = None,
    softmax_over: str = "outputs",
    leaky: bool = False,
) -> Tensor:
    """The softmax of the pairs that the masks keep. The result has the dtype of ``logits``."""
    masked = masked_logits(widen(logits), input_mask, output_mask)
    return leaky_softmax(masked, SOFTMAX_AXES[softmax_over], leaky, may_be_empty=True).to(logits.dtype)


def masked_logits(logits: Tensor, input_mask: Tensor | None, output_mask: Tensor | None) -> Tensor:
    """Minus infinity takes a pair out of either softmax."""
    if input_mask is not None:
        logits = torch.where(input_mask[..., None], logits, -math.inf)
    if output_mask is not None:
        logits = torch.where(output_mask[..., None, :], logits, -math.inf)
    return logits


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


def leaky_softmax(logits: Tensor, dim: int, leaky: bool, may_be_empty: bool) -> Tensor:
    """A softmax with an optional extra zero logit, which gives zeros where all logits are -inf."""
    if leaky:
        leak = torch.zeros_like(logits.narrow(dim, 0, 1))
        return torch.cat([logits, leak], dim).softmax(dim).narrow(dim, 0, logits.shape[dim])
    if not may_be_empty:
        return logits.softmax(dim)
    empty = (logits == -math.inf).all(dim, keepdim=True)
    return torch.where(empty, 0, torch.where(empty, 0, logits).softmax(dim))


def clamped_length(square: Tensor, shortest: float) -> Tensor:
    """Clamped before the root, whose derivative at zero is infinite."""
    return square.clamp(min=shortest**2).sqrt()


def direction(vectors: Tensor) -> Tensor:
    """Unit vectors along the last axis, whose dot products are torch's `cosine_similarity`."""
    return vectors / clamped_length(vectors.square().sum(-1, keepdim=True), SHORTEST_IN_A_COSINE)
