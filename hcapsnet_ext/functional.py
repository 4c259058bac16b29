"""The public functions: check the arguments, then run the path that `routing_path` names."""

from typing import Any

import torch
from torch import Tensor

from hcapsnet_ext import reference
from hcapsnet_ext.validation import (
    BACKENDS,
    check_choice,
    check_options,
    check_routing,
    check_squash,
    check_votes,
)


def routing_path(device: torch.device | str, backend: str = "auto") -> str:
    """Name what routing runs on a device: "cuda", "cpu" or "reference"."""
    check_choice("backend", backend, BACKENDS)
    if backend == "native":
        raise RuntimeError(f'backend="native": no kernels are built for {device}')
    return "reference"


def dynamic_routing(
    u: Tensor,
    weight: Tensor,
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
    backend: str = "auto",
) -> Any:
    """Route input capsules u [..., I, D] through weight [I or 1, J or 1, E, D] to v [..., J, E].

    Args:
        iterations: how often v is computed.
        bias: [J, E], added to the weighted sum of votes in every iteration.
        logits: initial logits, broadcastable to [..., I, J]. They give J when the weight has none.
        input_mask: bool [..., I]. An input marked False has no effect, whatever it holds.
        mask_after_softmax: masked inputs take part in the softmax, and lose their coupling after it.
        output_mask: bool [..., J]. An output marked False is left out of the softmax, and is zero.
        softmax_over: "outputs" or "inputs", the axis along which couplings sum to 1.
        detach: cut the votes' gradient in every iteration but the last.
        leaky: add one zero logit to the softmax, as "none of the above".
        activation: "squash", "exponential", or None to return the last sum as it is.
        squash_k, eps: see `squash`.
        return_coupling: return (v, c), with the last iteration's couplings c [..., I, J].
        backend: "auto", "native" (raise rather than fall back) or "reference" (plain PyTorch).
    """
    check_routing(u, weight, bias, logits, input_mask, output_mask)
    check_options(
        iterations,
        mask_after_softmax,
        softmax_over,
        detach,
        leaky,
        activation,
        squash_k,
        eps,
        return_coupling,
        backend,
    )
    routing_path(u.device, backend)
    return reference.dynamic_routing(
        u,
        weight,
        iterations,
        bias=bias,
        logits=logits,
        input_mask=input_mask,
        mask_after_softmax=mask_after_softmax,
        output_mask=output_mask,
        softmax_over=softmax_over,
        detach=detach,
        leaky=leaky,
        activation=activation,
        squash_k=squash_k,
        eps=eps,
        return_coupling=return_coupling,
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
    detach: bool = False,
    leaky: bool = False,
    activation: str | None = "squash",
    squash_k: float = 1.0,
    eps: float = 1e-7,
    return_coupling: bool = False,
    backend: str = "auto",
) -> Any:
    """Route precomputed votes [..., I, J, E] to v [..., J, E], with the options of `dynamic_routing`."""
    check_votes(votes, bias, logits, input_mask, output_mask)
    check_options(
        iterations,
        mask_after_softmax,
        softmax_over,
        detach,
        leaky,
        activation,
        squash_k,
        eps,
        return_coupling,
        backend,
    )
    routing_path(votes.device, backend)
    return reference.route_votes(
        votes,
        iterations,
        bias=bias,
        logits=logits,
        input_mask=input_mask,
        mask_after_softmax=mask_after_softmax,
        output_mask=output_mask,
        softmax_over=softmax_over,
        detach=detach,
        leaky=leaky,
        activation=activation,
        squash_k=squash_k,
        eps=eps,
        return_coupling=return_coupling,
    )


def squash(
    s: Tensor,
    dim: int = -1,
    *,
    activation: str = "squash",
    squash_k: float = 1.0,
    eps: float = 1e-7,
    backend: str = "auto",
) -> Tensor:
    """Shrink the vectors along ``dim`` to lengths below 1, keeping their directions and dtype.

    With q = |s|² and n = sqrt(q + eps), "squash" gives q / (squash_k + q) · s / n, and "exponential"
    gives (1 - exp(-n)) · s / n.
    """
    check_squash(s, dim, activation, squash_k, eps, backend)
    routing_path(s.device, backend)
    return reference.squash(s, dim, activation=activation, squash_k=squash_k, eps=eps)
