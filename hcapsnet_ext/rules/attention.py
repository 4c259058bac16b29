"""Self-attention routing: Mazzia, Salvetti and Chiaberge, "Efficient-CapsNet" (2021)."""

from typing import Any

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
    c = softmax_coupling(votes.agreement(votes.total() * weight.shape[2] ** -0.5)) + bias
    v = squash(votes.transform(c), activation="exponential", eps=0)
    return (v, c) if return_coupling else v


@fx_leaf
def attention_routing(
    u: Tensor, weight: Tensor, bias: Tensor, *, return_coupling: bool = False, backend: str = "auto"
) -> Any:
    """Route u [..., I, D] through weight [I or 1, J, E, D] to v [..., J, E], in one step.

    A vote's logit is its agreement with all votes for the same output. ``bias`` [I, J] is added to the
    couplings after the softmax. With ``return_coupling``, return (v, c [..., I, J]), the bias included.
    """
    sizes = check_votes(u, weight)
    check_shape("bias", bias, "I, J", (sizes.in_capsules, sizes.out_capsules), u)
    check_flag("return_coupling", return_coupling)
    route = _route if runs_on_blocks(u, weight, backend) else reference.attention_routing
    return route(u, weight, bias, return_coupling=return_coupling)
