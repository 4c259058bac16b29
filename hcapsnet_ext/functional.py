"""The public functions: check the arguments, then run the kernels or the reference."""

from typing import Any

from torch import Tensor

from hcapsnet_ext import reference
from hcapsnet_ext.ops import softmax as softmax_op
from hcapsnet_ext.ops import squash as squash_op
from hcapsnet_ext.ops.dynamic.call import Activation, Coupling, Detach, Rule, Tensors
from hcapsnet_ext.ops.dynamic.entry import check_routing, check_vote_routing, route
from hcapsnet_ext.ops.votes import blocks
from hcapsnet_ext.ops.votes.checks import check_agreement, check_lengths, check_transform
from hcapsnet_ext.runtime.backend import runs_natively
from hcapsnet_ext.runtime.tracing import fx_leaf


@fx_leaf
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
    detach: Detach = False,
    leaky: bool = False,
    activation: Activation = "squash",
    squash_k: float = 1.0,
    eps: float = 1e-7,
    return_coupling: bool = False,
    batch_mean: bool = False,
    coupling: Coupling = None,
    accumulate: bool = True,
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
        detach: cut the votes' gradient in every iteration but the last, or with "agreement", all gradient
            through the agreement.
        leaky: add one zero logit to the softmax, as "none of the above".
        activation: "squash", "exponential", None to return the last sum as it is, or any function of the
            sums s [..., J, E], which makes the call run on the building blocks.
        squash_k, eps: see `squash`.
        return_coupling: return (v, c), with the last iteration's couplings c [..., I, J].
        batch_mean: move every sample's logits by the mean agreement of the batch.
        coupling: any function of the logits [..., I, J], in place of the softmax.
        accumulate: if False, the logits are the initial ones plus the last agreement alone.
        backend: "auto", "native" (raise rather than fall back) or "reference" (plain PyTorch).
    """
    tensors = Tensors(u, weight, bias, logits, input_mask, output_mask)
    options = Rule(
        iterations, softmax_over, mask_after_softmax, detach, leaky, activation, squash_k, eps,
        return_coupling, batch_mean, coupling, accumulate,
    )  # fmt: skip
    return route(tensors, check_routing(tensors, options), backend)


@fx_leaf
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
    detach: Detach = False,
    leaky: bool = False,
    activation: Activation = "squash",
    squash_k: float = 1.0,
    eps: float = 1e-7,
    return_coupling: bool = False,
    batch_mean: bool = False,
    coupling: Coupling = None,
    accumulate: bool = True,
    backend: str = "auto",
) -> Any:
    """Route precomputed votes [..., I, J, E] to v [..., J, E], with the options of `dynamic_routing`."""
    tensors = Tensors(votes, None, bias, logits, input_mask, output_mask)
    options = Rule(
        iterations, softmax_over, mask_after_softmax, detach, leaky, activation, squash_k, eps,
        return_coupling, batch_mean, coupling, accumulate,
    )  # fmt: skip
    return route(tensors, check_vote_routing(tensors, options), backend)


@fx_leaf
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
    options = squash_op.checked_options((s,), (activation, squash_k, eps, dim))
    if not runs_natively(s, backend):
        return reference.squash(s, dim, activation=activation, squash_k=squash_k, eps=eps)
    return squash_op.squash(s, options)


@fx_leaf
def vote_transform(
    u: Tensor, weight: Tensor, c: Tensor, *, matrix_pose: bool = False, backend: str = "auto"
) -> Tensor:
    """s [..., J, E] = Σᵢ c[..., i, j] · û[..., i, j], where the votes û = weight[i, j] @ u[..., i].

    u is [..., I, D], weight [I or 1, J or 1, E, D], and c broadcasts to [..., I, J]. With ``matrix_pose``,
    each u is a row-major P×P matrix, weight is [I or 1, J or 1, P, P], and û = u @ weight[i, j].
    """
    sizes, dtype, too_large = check_transform((u, weight, c), (matrix_pose,))
    if not runs_natively(u, backend, too_large):
        return reference.vote_transform(u, weight, c, matrix_pose=matrix_pose)
    return blocks.transform(u, weight, c, sizes, matrix_pose, dtype)


@fx_leaf
def agreement(
    u: Tensor, weight: Tensor, x: Tensor, *, matrix_pose: bool = False, backend: str = "auto"
) -> Tensor:
    """The dot products [..., I, J] of the votes of `vote_transform` with x [..., J, E]."""
    sizes, dtype, too_large = check_agreement((u, weight, x), (matrix_pose,))
    if not runs_natively(u, backend, too_large):
        return reference.agreement(u, weight, x, matrix_pose=matrix_pose)
    return blocks.agreement(u, weight, x, sizes, matrix_pose, dtype)


@fx_leaf
def squared_vote_lengths(
    u: Tensor, weight: Tensor, *, matrix_pose: bool = False, backend: str = "auto"
) -> Tensor:
    """The squared lengths [..., I, J] of the votes of `vote_transform`."""
    sizes, dtype, too_large = check_lengths((u, weight), (matrix_pose,))
    if not runs_natively(u, backend, too_large):
        return reference.squared_vote_lengths(u, weight, matrix_pose=matrix_pose)
    return blocks.squared_lengths(u, weight, sizes, matrix_pose, dtype)


@fx_leaf
def softmax_coupling(
    logits: Tensor,
    *,
    input_mask: Tensor | None = None,
    output_mask: Tensor | None = None,
    softmax_over: str = "outputs",
    leaky: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Couplings [..., I, J] from logits, in their dtype, with the options of `dynamic_routing`.

    A masked pair has no coupling. Where no pair is left in a softmax, the result is zero.
    """
    options = softmax_op.checked_options((logits, input_mask, output_mask), (softmax_over, leaky))
    if not runs_natively(logits, backend):
        return reference.softmax_coupling(
            logits, input_mask=input_mask, output_mask=output_mask, softmax_over=softmax_over, leaky=leaky
        )
    return softmax_op.softmax_coupling(logits, input_mask, output_mask, options)
