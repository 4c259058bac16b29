"""Self-attention routing: Mazzia, Salvetti and Chiaberge, "Efficient-CapsNet" (2021)."""

import math
from typing import Any, Literal, overload

from torch import Tensor

from hcapsnet_ext import reference
from hcapsnet_ext.functional import softmax_coupling, squash
from hcapsnet_ext.ops.votes.checks import check_votes
from hcapsnet_ext.rules.checks import check_shape, runs_on_blocks
from hcapsnet_ext.rules.votes import votes_of
from hcapsnet_ext.runtime.checks import check_flag
from hcapsnet_ext.runtime.precision import in_full_precision
from hcapsnet_ext.runtime.tracing import fx_leaf


@in_full_precision
def _route(u: Tensor, weight: Tensor, bias: Tensor, *, return_coupling: bool) -> Any:
    votes = votes_of(u, weight)
    # An infinite total could give logits of -inf, which the softmax would take for a mask.
    total = votes.total().nan_to_num(math.nan, math.nan, math.nan)
    c = softmax_coupling(votes.agreement(total * weight.shape[2] ** -0.5)) + bias
    v = squash(votes.transform(c), activation="exponential", eps=0)
    return (v, c) if return_coupling else v


@overload
def attention_routing(
    u: Tensor, weight: Tensor, bias: Tensor, *, return_coupling: Literal[False] = ..., backend: str = ...
) -> Tensor: ...
@overload
def attention_routing(
    u: Tensor, weight: Tensor, bias: Tensor, *, return_coupling: Literal[True], backend: str = ...
) -> tuple[Tensor, Tensor]: ...
@overload
def attention_routing(
    u: Tensor, weight: Tensor, bias: Tensor, *, return_coupling: bool, backend: str = ...
) -> Tensor | tuple[Tensor, Tensor]: ...
@fx_leaf
def attention_routing(
    u: Tensor, weight: Tensor, bias: Tensor, *, return_coupling: bool = False, backend: str = "auto"
) -> Tensor | tuple[Tensor, Tensor]:
    """Route in one step by self-attention, as Efficient-CapsNet does (Mazzia et al., 2021).

    A vote's logit is its dot product with the sum of all votes for the same output, divided by √E. The
    outputs get the exponential squash.

    Args:
        u: Input capsules, `[..., I, D]`.
        weight: Vote matrices, `[I or 1, J, E, D]`.
        bias: `[I, J]`, added to the couplings after the softmax.
        return_coupling: Also return the last couplings.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).

    Returns:
        The outputs `v [..., J, E]`. With `return_coupling`, the pair of `v` and the couplings `[..., I, J]`.
        They include the bias.

    Examples:
        >>> u, weight = torch.randn(2, 32, 8), torch.randn(32, 10, 16, 8)
        >>> attention_routing(u, weight, torch.zeros(32, 10)).shape
        torch.Size([2, 10, 16])
    """
    sizes = check_votes(u, weight)
    check_shape("bias", bias, "I, J", (sizes.in_capsules, sizes.out_capsules), u)
    check_flag("return_coupling", return_coupling)
    route = _route if runs_on_blocks(u, weight, backend) else reference.attention_routing
    return route(u, weight, bias, return_coupling=return_coupling)
