"""Tsai, Srivastava, Goh and Salakhutdinov, "Capsules with Inverted Dot-Product Attention Routing" (2020)."""

from typing import Any

import torch
from torch import Tensor

from hcapsnet_ext import reference
from hcapsnet_ext.functional import softmax_coupling
from hcapsnet_ext.ops.votes.checks import check_votes
from hcapsnet_ext.rules.checks import check_shape, runs_on_blocks
from hcapsnet_ext.rules.votes import votes_of
from hcapsnet_ext.runtime.checks import check_flag, check_iterations
from hcapsnet_ext.runtime.precision import in_full_precision
from hcapsnet_ext.runtime.tracing import fx_leaf


@in_full_precision
def _route(
    u: Tensor,
    weight: Tensor,
    gain: Tensor,
    shift: Tensor,
    iterations: int,
    *,
    matrix_pose: bool,
    start: Tensor | None,
    return_coupling: bool,
) -> Any:
    votes, v, outputs = votes_of(u, weight, matrix_pose), start, weight.shape[1]
    c = u.new_ones(()) / outputs
    for _ in range(iterations):
        if v is None:
            s = votes.total() / outputs
        else:
            c = softmax_coupling(votes.agreement(v * v.shape[-1] ** -0.5))
            s = votes.transform(c)
        v = _normalised(s, gain, shift)
    return (v, c.expand(*u.shape[:-1], outputs)) if return_coupling else v


def _normalised(s: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    """Not torch's layer_norm, whose third derivative is wrong."""
    centred = s - s.mean(-1, keepdim=True)
    return torch.addcmul(shift, centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt(), gain)


def check_out_dim(name: str, out_dim: int) -> None:
    if out_dim < 2:
        raise ValueError(f"{name} must give outputs of at least 2 numbers: one alone is normalised to zero")


@fx_leaf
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
    backend: str = "auto",
) -> Any:
    """Route u [..., I, D] through weight [I or 1, J, E, D] to v [..., J, E], which is layer-normalised.

    ``gain`` and ``shift`` [E] are those of the normalisation. The first iteration couples evenly or, given
    an earlier v as ``start``, by agreement with it. For ``matrix_pose``, see `vote_transform`.
    With ``return_coupling``, return (v, c [..., I, J]).
    """
    batch, _, _, outputs, out_dim = check_votes(u, weight, matrix_pose)
    check_out_dim("weight", out_dim)
    check_shape("gain", gain, "E", (out_dim,), u)
    check_shape("shift", shift, "E", (out_dim,), u)
    if start is not None:
        check_shape("start", start, "..., J, E", (*batch, outputs, out_dim), u)
    check_iterations(iterations)
    check_flag("return_coupling", return_coupling)
    route = _route if runs_on_blocks(u, weight, backend) else reference.inverted_routing
    return route(
        u,
        weight,
        gain,
        shift,
        iterations,
        matrix_pose=matrix_pose,
        start=start,
        return_coupling=return_coupling,
    )
