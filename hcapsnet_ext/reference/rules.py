"""Self-attention routing, self-routing, k-means routing and inverted dot-product routing, on stored votes."""

import math
from typing import Any

import torch
from torch import Tensor

from hcapsnet_ext.reference import blocks
from hcapsnet_ext.reference.blocks import SHORTEST_IN_A_COSINE, clamped_length, stored_votes
from hcapsnet_ext.runtime.precision import in_full_precision


def as_divisor(total: Tensor) -> Tensor:
    """1 in place of a total of nothing, or of so little that the quotient's gradient would overflow."""
    limits = torch.finfo(total.dtype)
    return torch.where(total.abs() < limits.tiny / limits.eps, 1, total)


@in_full_precision
def attention_routing(u: Tensor, weight: Tensor, bias: Tensor, *, return_coupling: bool = False) -> Any:
    """Couple each vote by its agreement with all votes for its output."""
    votes = stored_votes(u, weight)
    logits = (votes * votes.sum(-3, keepdim=True)).sum(-1) / math.sqrt(votes.shape[-1])
    c = logits.softmax(-1) + bias
    v = blocks.squash((c[..., None] * votes).sum(-3), activation="exponential", eps=0)
    return (v, c) if return_coupling else v


@in_full_precision
def self_routing(
    u: Tensor,
    a: Tensor,
    weight: Tensor | None,
    route_weight: Tensor,
    bias: Tensor,
    *,
    return_coupling: bool = False,
) -> Any:
    """Let each input choose its couplings, and average the votes."""
    c = (stored_votes(u, route_weight[:, :, None])[..., 0] + bias).softmax(-1)
    shares = c * a[..., None]
    act = shares.sum(-2) / as_divisor(a.sum(-1))[..., None]
    v = None
    if weight is not None:
        proportions = shares / as_divisor(shares.sum(-2, keepdim=True))
        v = (proportions[..., None] * stored_votes(u, weight)).sum(-3)
    return (v, act, c) if return_coupling else (v, act)


@in_full_precision
def kmeans_routing(
    u: Tensor,
    weight: Tensor,
    iterations: int = 3,
    *,
    similarity: str = "dot",
    squash: bool = True,
    return_coupling: bool = True,
) -> Any:
    """Cluster the votes softly, with each output as a centre."""
    votes = stored_votes(u, weight)
    s = votes.sum(-3) / votes.shape[-2]
    for _ in range(iterations):
        c = _similarity(similarity, votes, s[..., None, :, :]).softmax(-1)
        s = (c[..., None] * votes).sum(-3)
    v = blocks.squash(s, eps=0) if squash else s
    return (v, c) if return_coupling else v


def _similarity(name: str, votes: Tensor, s: Tensor) -> Tensor:
    if name == "pearson":
        votes, s = votes - votes.mean(-1, keepdim=True), s - s.mean(-1, keepdim=True)
    dot, s_square = (votes * s).sum(-1), (s * s).sum(-1)
    if name == "dot":
        return dot / clamped_length(s_square, 1e-12)
    vote_square = (votes * votes).sum(-1)
    if name == "tanimoto":
        return dot / (vote_square + s_square - dot).clamp(min=1e-8)
    return (
        dot
        / clamped_length(vote_square, SHORTEST_IN_A_COSINE)
        / clamped_length(s_square, SHORTEST_IN_A_COSINE)
    )


@in_full_precision
def inverted_routing(
    u: Tensor,
    weight: Tensor,
    gain: Tensor,
    shift: Tensor,
    iterations: int = 2,
    *,
    matrix_pose: bool = False,
    start: Tensor | None = None,
    return_coupling: bool = False,
) -> Any:
    """Couple by agreement with the last outputs alone, and normalise each sum's numbers."""
    votes, v = stored_votes(u, weight, matrix_pose=matrix_pose), start
    for _ in range(iterations):
        logits = torch.zeros_like(votes[..., 0]) if v is None else (votes * v[..., None, :, :]).sum(-1)
        c = (logits / math.sqrt(votes.shape[-1])).softmax(-1)
        s = (c[..., None] * votes).sum(-3)
        centred = s - s.mean(-1, keepdim=True)
        v = gain * centred / ((centred * centred).mean(-1, keepdim=True) + 1e-5).sqrt() + shift
    return (v, c) if return_coupling else v
