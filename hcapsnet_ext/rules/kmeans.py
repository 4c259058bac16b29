"""k-means routing, as in leftthomas/CapsuleLayer."""

from collections.abc import Callable
from typing import Any, Literal, overload

from torch import Tensor

from hcapsnet_ext import functional, reference
from hcapsnet_ext.functional import dynamic_routing, softmax_coupling
from hcapsnet_ext.ops.votes.checks import check_votes
from hcapsnet_ext.reference.blocks import SHORTEST_IN_A_COSINE, clamped_length, direction
from hcapsnet_ext.rules.checks import runs_on_blocks
from hcapsnet_ext.rules.votes import Votes, votes_of
from hcapsnet_ext.runtime.checks import check_choice, check_flag, check_iterations
from hcapsnet_ext.runtime.precision import in_full_precision
from hcapsnet_ext.runtime.tracing import fx_leaf

Similarity = Callable[[Tensor], Tensor]  # from the centres s [..., J, E] to logits [..., I, J]


@in_full_precision
def _route(
    u: Tensor, weight: Tensor, iterations: int, *, similarity: str, squash: bool, return_coupling: bool
) -> Any:
    if similarity == "dot":
        s, c = _fused_dot(u, weight, iterations, return_coupling)
    else:
        votes = votes_of(u, weight)
        similarity_to = _SIMILARITIES[similarity](votes)
        s = votes.total() / weight.shape[1]
        for _ in range(iterations):
            c = softmax_coupling(similarity_to(s))
            s = votes.transform(c)
    v = functional.squash(s, eps=0) if squash else s
    return (v, c) if return_coupling else v


def _fused_dot(u: Tensor, weight: Tensor, iterations: int, return_coupling: bool) -> Any:
    """Dynamic routing with replaced logits, since a squash with k = 0 leaves each centre's direction."""
    results = dynamic_routing(
        u, weight, iterations + 1,
        accumulate=False, activation=None, squash_k=0.0, eps=1e-24, return_coupling=return_coupling,
    )  # fmt: skip
    return results if return_coupling else (results, None)


def _cosine(votes: Votes) -> Similarity:
    lengths = clamped_length(votes.squared_lengths(), SHORTEST_IN_A_COSINE)
    return lambda s: votes.agreement(direction(s)) / lengths


def _pearson(votes: Votes) -> Similarity:
    cosine = _cosine(votes.centred())
    return lambda s: cosine(s - s.mean(-1, keepdim=True))


def _tanimoto(votes: Votes) -> Similarity:
    squares = votes.squared_lengths()

    def similarity_to(s: Tensor) -> Tensor:
        dot = votes.agreement(s)
        return dot / (squares + s.square().sum(-1)[..., None, :] - dot).clamp(min=1e-8)

    return similarity_to


_SIMILARITIES = {"cosine": _cosine, "pearson": _pearson, "tanimoto": _tanimoto}


def check_options(iterations: int, similarity: str, squash: bool) -> None:
    check_iterations(iterations)
    check_choice("similarity", similarity, ("dot", *_SIMILARITIES))
    check_flag("squash", squash)


@overload
def kmeans_routing(
    u: Tensor,
    weight: Tensor,
    iterations: int = ...,
    *,
    return_coupling: Literal[True] = ...,
    similarity: str = ...,
    squash: bool = ...,
    backend: str = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def kmeans_routing(
    u: Tensor,
    weight: Tensor,
    iterations: int = ...,
    *,
    return_coupling: Literal[False],
    similarity: str = ...,
    squash: bool = ...,
    backend: str = ...,
) -> Tensor: ...
@overload
def kmeans_routing(
    u: Tensor,
    weight: Tensor,
    iterations: int = ...,
    *,
    return_coupling: bool,
    similarity: str = ...,
    squash: bool = ...,
    backend: str = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...
@fx_leaf
def kmeans_routing(
    u: Tensor,
    weight: Tensor,
    iterations: int = 3,
    *,
    similarity: str = "dot",
    squash: bool = True,
    return_coupling: bool = True,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Route by soft k-means, with each output as the centre of a cluster of votes.

    Each iteration takes the couplings anew from the votes' similarity to the last sums.

    Args:
        u: Input capsules, `[..., I, D]`.
        weight: Vote matrices, `[I or 1, J, E, D]`.
        iterations: How many times the couplings are computed.
        similarity: `"dot"`, `"cosine"`, `"pearson"` or `"tanimoto"`.
        squash: Squash the result.
        return_coupling: Also return the last couplings.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).

    Returns:
        The outputs `v [..., J, E]` and the couplings `[..., I, J]`, or `v` alone if `return_coupling` is
        False.

    Examples:
        >>> u, weight = torch.randn(2, 32, 8), torch.randn(32, 10, 16, 8)
        >>> v, c = kmeans_routing(u, weight, similarity="cosine")
        >>> v.shape, c.shape
        (torch.Size([2, 10, 16]), torch.Size([2, 32, 10]))
    """
    check_votes(u, weight)
    check_options(iterations, similarity, squash)
    check_flag("return_coupling", return_coupling)
    route = _route if runs_on_blocks(u, weight, backend) else reference.kmeans_routing
    return route(u, weight, iterations, similarity=similarity, squash=squash, return_coupling=return_coupling)
