"""Self-routing: Hahn, Pyeon and Kim, "Self-Routing Capsule Networks" (2019)."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from hcapsnet_ext import reference
from hcapsnet_ext.functional import softmax_coupling, vote_transform
from hcapsnet_ext.ops.votes.checks import check_votes
from hcapsnet_ext.reference.rules import as_divisor
from hcapsnet_ext.rules.checks import check_shape, runs_on_blocks
from hcapsnet_ext.runtime.checks import check_flag, check_float
from hcapsnet_ext.runtime.precision import in_full_precision
from hcapsnet_ext.runtime.tracing import fx_leaf


def _logits(u: Tensor, route_weight: Tensor, bias: Tensor) -> Tensor:
    logits = torch.einsum("...id,ijd->...ij", u, route_weight)
    # The softmax takes a row of -inf for a masked input, but an infinite input must give NaN.
    zero_or_nan = 0 * logits[..., :1].detach()
    logits = logits + bias
    return logits + zero_or_nan


@in_full_precision
def _route(
    u: Tensor, a: Tensor, weight: Tensor | None, route_weight: Tensor, bias: Tensor, *, return_coupling: bool
) -> Any:
    c = softmax_coupling(_logits(u, route_weight, bias))
    shares = a[..., None] * c
    received = shares.sum(-2)
    v = None if weight is None else vote_transform(u, weight, shares) / as_divisor(received)[..., None]
    act = received / as_divisor(a.sum(-1, keepdim=True))
    return (v, act, c) if return_coupling else (v, act)


@overload
def self_routing(
    u: Tensor,
    a: Tensor,
    weight: Tensor | None,
    route_weight: Tensor,
    bias: Tensor,
    *,
    return_coupling: Literal[False] = ...,
    backend: str = ...,
) -> tuple[Tensor | None, Tensor]: ...
@overload
def self_routing(
    u: Tensor,
    a: Tensor,
    weight: Tensor | None,
    route_weight: Tensor,
    bias: Tensor,
    *,
    return_coupling: Literal[True],
    backend: str = ...,
) -> tuple[Tensor | None, Tensor, Tensor]: ...
@overload
def self_routing(
    u: Tensor,
    a: Tensor,
    weight: Tensor | None,
    route_weight: Tensor,
    bias: Tensor,
    *,
    return_coupling: bool,
    backend: str = ...,
) -> tuple[Tensor | None, Tensor] | tuple[Tensor | None, Tensor, Tensor]: ...
@fx_leaf
def self_routing(
    u: Tensor,
    a: Tensor,
    weight: Tensor | None,
    route_weight: Tensor,
    bias: Tensor,
    *,
    return_coupling: bool = False,
    backend: str = "auto",
) -> tuple[Tensor | None, Tensor] | tuple[Tensor | None, Tensor, Tensor]:
    """Route in one step, with couplings that each input chooses for itself (Hahn et al., 2019).

    An output is the mean of its votes, weighted by activation times coupling, or zero if it receives nothing.
    Its activation is its share of all the inputs' activation.

    Args:
        u: Input capsules, `[..., I, D]`.
        a: The inputs' activations, `[..., I]`.
        weight: Vote matrices, `[I or 1, J, E, D]`, or None to compute only the activations.
        route_weight: `[I, J, D]`, which maps each input to its logits.
        bias: `[I, J]`, added to the logits.
        return_coupling: Also return the last couplings.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).

    Returns:
        The outputs `v [..., J, E]`, or None without a weight, and their activations `[..., J]`. With
        `return_coupling`, the couplings `[..., I, J]` come third.

    Examples:
        >>> u, weight = torch.randn(2, 32, 8), torch.randn(32, 10, 16, 8)
        >>> v, act = self_routing(u, torch.rand(2, 32), weight, torch.zeros(32, 10, 8), torch.zeros(32, 10))
        >>> v.shape, act.shape
        (torch.Size([2, 10, 16]), torch.Size([2, 10]))
    """
    if weight is None:
        check_float("u", u)
        check_float("route_weight", route_weight)
        if u.dim() < 2:
            raise ValueError(f"u must have shape [..., I, D], got {list(u.shape)}")
        outputs = route_weight.shape[1] if route_weight.dim() > 1 else 1
    else:
        outputs = check_votes(u, weight).out_capsules
    inputs, in_dim = u.shape[-2:]
    check_shape("a", a, "..., I", tuple(u.shape[:-1]), u)
    check_shape("route_weight", route_weight, "I, J, D", (inputs, outputs, in_dim), u)
    check_shape("bias", bias, "I, J", (inputs, outputs), u)
    check_flag("return_coupling", return_coupling)
    route = _route if runs_on_blocks(u, weight, backend) else reference.self_routing
    return route(u, a, weight, route_weight, bias, return_coupling=return_coupling)
