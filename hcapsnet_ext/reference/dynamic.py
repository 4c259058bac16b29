"""Dynamic routing in plain PyTorch, with every option."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hcapsnet_ext.reference.blocks import direction, leaky_softmax, squash, stored_votes
from hcapsnet_ext.runtime.checks import SOFTMAX_AXES
from hcapsnet_ext.runtime.precision import result_dtype, widen

# What a coupling function sees of a masked pair. With -inf, a learned temperature's gradient would be NaN.
MASKED_LOGIT = -1e9


def dynamic_routing(
    u: Tensor,
    weight: Tensor,
    iterations: int = 3,
    *,
    input_mask: Tensor | None = None,
    mask_after_softmax: bool = False,
    **options: Any,
) -> Any:
    """Compute the votes ``weight[i, j] @ u[..., i]`` and route them, with `route_votes`' options."""
    if input_mask is not None and not mask_after_softmax:
        # Masking the votes alone would let a NaN in the padding reach the weight's gradient.
        u = torch.where(input_mask[..., None], u, 0)
    return route_votes(
        stored_votes(u, weight),
        iterations,
        input_mask=input_mask,
        mask_after_softmax=mask_after_softmax,
        dtype=result_dtype(u),
        **options,
    )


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
    detach: bool | str = False,
    leaky: bool = False,
    activation: str | Callable[[Tensor], Tensor] | None = "squash",
    squash_k: float = 1.0,
    eps: float = 1e-7,
    return_coupling: bool = False,
    batch_mean: bool = False,
    coupling: Callable[[Tensor], Tensor] | None = None,
    accumulate: bool = True,
    similarity: str = "dot",
    dtype: torch.dtype | None = None,
) -> Any:
    """Route votes by agreement. Returns v, or (v, last coupling) with ``return_coupling``, in ``dtype``."""
    dtype, votes = dtype or result_dtype(votes), widen(votes)
    may_be_empty = any(given is not None for given in (logits, input_mask, output_mask))
    zeros = torch.zeros_like(votes[..., 0])
    logits = zeros if logits is None else zeros + logits
    early_mask = None if mask_after_softmax else input_mask
    if early_mask is not None:
        votes = torch.where(early_mask[..., None, None], votes, 0)
        logits = torch.where(early_mask[..., None], logits, -math.inf)
    if output_mask is not None:
        votes = torch.where(output_mask[..., None, :, None], votes, 0)
        logits = torch.where(output_mask[..., None, :], logits, -math.inf)
    initial = logits

    for iteration in range(iterations):
        last = iteration == iterations - 1
        current_votes = votes.detach() if detach and not last else votes
        if coupling is None:
            c = leaky_softmax(logits, SOFTMAX_AXES[softmax_over], leaky, may_be_empty)
        else:
            c = coupled_by_function(coupling, logits, early_mask, output_mask)
        if input_mask is not None:
            c = torch.where(input_mask[..., None], c, 0)
        s = (c[..., None] * current_votes).sum(-3)
        if bias is not None:
            s = s + bias
        if output_mask is not None:
            s = torch.where(output_mask[..., None], s, 0)
        if callable(activation):
            v = activated_by_function(activation, s, output_mask, dtype)
        elif last and activation is None:
            v = s
        else:
            v = squash(s, activation=activation or "squash", squash_k=squash_k, eps=eps)
        if not last:
            compared = (current_votes, v) if similarity == "dot" else (direction(current_votes), direction(s))
            agreement = (compared[0] * compared[1][..., None, :, :]).sum(-1)
            if detach == "agreement":
                agreement = agreement.detach()
            logits = (logits if accumulate else initial) + (
                mean_over_batch(agreement) if batch_mean else agreement
            )
    return (v.to(dtype), c.to(dtype)) if return_coupling else v.to(dtype)


def activated_by_function(
    function: Callable[[Tensor], Tensor], s: Tensor, output_mask: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """A user's activation sees s in the dtype of the results, and masked outputs stay zero."""
    v = _checked_result("activation", function(s.to(dtype)), s)
    return v if output_mask is None else torch.where(output_mask[..., None], v, 0)


def coupled_by_function(
    function: Callable[[Tensor], Tensor],
    logits: Tensor,
    input_mask: Tensor | None,
    output_mask: Tensor | None,
) -> Tensor:
    """A user's coupling function sees masked pairs as MASKED_LOGIT, and their couplings stay zero."""
    kept = None if input_mask is None else input_mask[..., None]
    if output_mask is not None:
        kept = output_mask[..., None, :] if kept is None else kept & output_mask[..., None, :]
    # A copy, since the function may work in place.
    seen = (
        logits.clone(memory_format=torch.contiguous_format)
        if kept is None
        else torch.where(kept, logits, MASKED_LOGIT)
    )
    c = _checked_result("coupling", function(seen), logits)
    return c if kept is None else torch.where(kept, c, 0)


def _checked_result(name: str, result: Any, argument: Tensor) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != argument.shape:
        got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(
            f"{name} must return a tensor of its argument's shape {list(argument.shape)}, got {got}"
        )
    return result.to(argument.dtype)


def mean_over_batch(plane: Tensor) -> Tensor:
    samples = math.prod(plane.shape[:-2])
    return plane.reshape(samples, *plane.shape[-2:]).sum(0) / max(samples, 1)
