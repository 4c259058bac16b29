"""Self-routing: Hahn, Pyeon and Kim, "Self-Routing Capsule Networks" (2019)."""

from typing import Any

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


@in_full_precision
def _route(
    u: Tensor, a: Tensor, weight: Tensor | None, route_weight: Tensor, bias: Tensor, *, return_coupling: bool
) -> Any:
    logits = torch.einsum("...id,ijd->...ij", u, route_weight)
    # That softmax takes a row of -inf for a masked input, but an infinite input must give NaN.
    c = softmax_coupling(logits + bias + 0 * logits[..., :1].detach())
    shares = a[..., None] * c
    received = shares.sum(-2)
    v = None if weight is None else vote_transform(u, weight, shares) / as_divisor(received)[..., None]
    act = received / as_divisor(a.sum(-1, keepdim=True))
    return (v, act, c) if return_coupling else (v, act)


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
) -> Any:
    """Route u [..., I, D] with activations a [..., I] to (v [..., J, E], act [..., J]), in one step.

    Each input chooses its own couplings, through ``route_weight`` [I, J, D] and ``bias`` [I, J]. v is the
    mean of the votes from ``weight`` [I or 1, J, E, D], weighted by a · c, and None without a weight. act is
    the output's share of all activation. An output that receives nothing is zero.
    With ``return_coupling``, return (v, act, c [..., I, J]).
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
