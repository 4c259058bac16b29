"""Tsai, Srivastava, Goh and Salakhutdinov, "Capsules with Inverted Dot-Product Attention Routing" (2020)."""

from typing import Any, Literal, overload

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


@overload
def inverted_routing(
    u: Tensor,
    weight: Tensor,
    gain: Tensor,
    shift: Tensor,
    iterations: int = ...,
    *,
    return_coupling: Literal[False] = ...,
    matrix_pose: bool = ...,
    start: Tensor | None = ...,
    backend: str = ...,
) -> Tensor: ...
@overload
def inverted_routing(
    u: Tensor,
    weight: Tensor,
    gain: Tensor,
    shift: Tensor,
    iterations: int = ...,
    *,
    return_coupling: Literal[True],
    matrix_pose: bool = ...,
    start: Tensor | None = ...,
    backend: str = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def inverted_routing(
    u: Tensor,
    weight: Tensor,
    gain: Tensor,
    shift: Tensor,
    iterations: int = ...,
    *,
    return_coupling: bool,
    matrix_pose: bool = ...,
    start: Tensor | None = ...,
    backend: str = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...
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
) -> Tensor | tuple[Tensor, Tensor]:
    """Route by inverted dot-product attention (Tsai et al., 2020).

    Each iteration takes the couplings from the votes' dot products with the last outputs alone, and
    layer-normalises the weighted sums.

    Args:
        u: Input capsules, `[..., I, D]`.
        weight: Vote matrices, `[I or 1, J, E, D]`, or `[I or 1, J, P, P]` with `matrix_pose`.
        gain: `[E]`, the normalisation's scale.
        shift: `[E]`, the normalisation's offset.
        iterations: How many times the outputs are computed.
        matrix_pose: Read each input as a row-major P×P matrix, which a P×P weight multiplies from the right.
            Then D = E = P².
        start: An earlier result `[..., J, E]` to continue from, as in concurrent routing. Without it the
            first iteration couples evenly.
        return_coupling: Also return the last couplings.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).

    Returns:
        The outputs `v [..., J, E]`. With `return_coupling`, the pair of `v` and the couplings `[..., I, J]`.

    Examples:
        >>> u, weight = torch.randn(2, 32, 8), torch.randn(32, 10, 16, 8)
        >>> inverted_routing(u, weight, torch.ones(16), torch.zeros(16)).shape
        torch.Size([2, 10, 16])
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
