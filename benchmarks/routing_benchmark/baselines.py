"""Routing as it is written in plain PyTorch, from the commonest form to the fastest we know.

None of them pays for the library's guards against NaN padding, zero vectors or half-precision overflow.
With the softmax over outputs, zeroing a padded input is all that its mask needs.
"""

import torch
from torch import Tensor


def _squash(s: Tensor) -> Tensor:
    q = s.square().sum(-1, keepdim=True)
    return q / (1 + q) * s / torch.sqrt(q + 1e-7)


def _squash_once(s: Tensor) -> Tensor:
    """The same with one product over s. The factored forms compile a little better so, the others worse."""
    q = s.square().sum(-1, keepdim=True)
    return s * (q / ((1 + q) * torch.sqrt(q + 1e-7)))


def _masked(u: Tensor, mask: Tensor | None) -> Tensor:
    return u if mask is None else u * mask[..., None]


def _route(votes: Tensor, iterations: int, logits: Tensor | None, detach: bool) -> Tensor:
    logits = torch.zeros_like(votes[..., 0]) if logits is None else logits
    inner = votes.detach() if detach else votes
    for _ in range(iterations - 1):
        v = _squash((logits.softmax(-1)[..., None] * inner).sum(1))
        logits = logits + (inner * v[:, None]).sum(-1)
    return _squash((logits.softmax(-1)[..., None] * votes).sum(1))


def broadcast(
    u: Tensor,
    weight: Tensor,
    iterations: int,
    logits: Tensor | None = None,
    input_mask: Tensor | None = None,
    detach: bool = False,
) -> Tensor:
    """Most published layers: a matmul that broadcasts the weight over the batch."""
    votes = weight @ _masked(u, input_mask)[:, :, None, :, None]
    return _route(votes[..., 0], iterations, logits, detach)


def einsum(
    u: Tensor,
    weight: Tensor,
    iterations: int,
    logits: Tensor | None = None,
    input_mask: Tensor | None = None,
    detach: bool = False,
) -> Tensor:
    """The votes from one batched matrix product."""
    return _route(torch.einsum("ijed,bid->bije", weight, _masked(u, input_mask)), iterations, logits, detach)


def factored(
    u: Tensor,
    weight: Tensor,
    iterations: int,
    logits: Tensor | None = None,
    input_mask: Tensor | None = None,
    detach: bool = False,
) -> Tensor:
    """No votes: couplings scale u before the weight is applied, and logits come from Wᵀv."""
    u = _masked(u, input_mask)
    if logits is not None and weight.shape[:2] == (1, 1):
        return _factored_one_matrix(u, weight[0, 0], iterations, logits, detach)
    batch, inputs, in_dim = u.shape
    outputs = weight.shape[1]
    matrices = weight.permute(1, 0, 3, 2).flatten(1, 2)  # [J, I·D, E]
    initial = None if logits is None else logits.permute(2, 0, 1)
    current, total = initial, None  # Logits [J, B, I], and the sum of all outputs so far.
    for remaining in reversed(range(iterations)):
        x, w = (u.detach(), matrices.detach()) if detach and remaining else (u, matrices)
        if current is None:
            v = _squash_once(torch.einsum("bk,jke->jbe", x.flatten(1), w) / outputs)
        else:
            v = _squash_once((current.softmax(0)[..., None] * x).flatten(2) @ w)
        if remaining:
            total = v if total is None else total + v
            current = ((total @ w.mT).view(outputs, batch, inputs, in_dim) * x).sum(-1)
            current = current if initial is None else current + initial
    return v.transpose(0, 1)


def _factored_one_matrix(u: Tensor, matrix: Tensor, iterations: int, logits: Tensor, detach: bool) -> Tensor:
    """The matrix leaves the sum over inputs, so it is applied J times for each sample, not I·J times."""
    x, w = (u.detach(), matrix.detach()) if detach else (u, matrix)
    logits = logits.mT.contiguous()
    for _ in range(iterations - 1):
        v = _squash_once(logits.softmax(1) @ x @ w.T)
        logits = torch.baddbmm(logits, v @ w, x.mT)
    return _squash_once(logits.softmax(1) @ u @ matrix.T)
