"""The public functions: check the arguments, then run the kernels or the reference."""

from typing import TYPE_CHECKING, Literal, TypedDict, overload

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

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Keywords(TypedDict, total=False):
    """For the overloads: every keyword of `dynamic_routing` that leaves its return type alone."""

    bias: Tensor | None
    logits: Tensor | None
    input_mask: Tensor | None
    mask_after_softmax: bool
    output_mask: Tensor | None
    softmax_over: str
    detach: Detach
    leaky: bool
    activation: Activation
    squash_k: float
    eps: float
    batch_mean: bool
    coupling: Coupling
    accumulate: bool
    similarity: str
    backend: str


@overload
def dynamic_routing(
    u: Tensor,
    weight: Tensor,
    iterations: int = ...,
    *,
    return_coupling: Literal[False] = ...,
    **options: "Unpack[_Keywords]",
) -> Tensor: ...
@overload
def dynamic_routing(
    u: Tensor,
    weight: Tensor,
    iterations: int = ...,
    *,
    return_coupling: Literal[True],
    **options: "Unpack[_Keywords]",
) -> tuple[Tensor, Tensor]: ...
@overload
def dynamic_routing(
    u: Tensor, weight: Tensor, iterations: int = ..., *, return_coupling: bool, **options: "Unpack[_Keywords]"
) -> Tensor | tuple[Tensor, Tensor]: ...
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
    similarity: str = "dot",
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Route I input capsules to J output capsules by agreement (Sabour, Frosst and Hinton, 2017).

    The vote of input i for output j is `weight[i, j] @ u[..., i, :]`. Each iteration takes couplings from the
    logits by a softmax, squashes each output's weighted sum of votes, and adds each vote's dot product with
    its output to the logits.

    Args:
        u: Input capsules, `[..., I, D]`.
        weight: Vote matrices, `[I or 1, J or 1, E, D]`. If the outputs share them, `logits` gives J.
        iterations: How many times the outputs are computed.
        bias: `[J, E]`, added to the weighted sum of votes in every iteration.
        logits: Initial logits that broadcast to `[..., I, J]` and may hold `-inf`. The default is zeros.
        input_mask: Boolean `[..., I]`. An input marked False has no effect, even if it is NaN.
        mask_after_softmax: Let masked inputs take part in the softmax, and zero their couplings after it.
            They must then be finite.
        output_mask: Boolean `[..., J]`. An output marked False is left out of the softmax, and is zero.
        softmax_over: `"outputs"` or `"inputs"`, the axis along which the couplings sum to 1.
        detach: If True, the votes get a gradient only from the last iteration, but a bias and initial logits
            get one from all. With `"agreement"`, no gradient passes through the agreement, so everything gets
            only the last iteration's.
        leaky: Add one zero logit to the softmax, which stands for "none of the above".
        activation: `"squash"`, `"exponential"`, any function of the sums `[..., J, E]`, or None to return the
            last sum unsquashed.
        squash_k: The constant in the squash's denominator; see `squash`.
        eps: Added to the squared length before its square root is taken.
        return_coupling: Also return the last couplings.
        batch_mean: Update every sample's logits by the mean agreement of the batch.
        coupling: A function that replaces the softmax. It maps logits `[..., I, J]`, in float32 or float64,
            to couplings of the same shape. It sees a masked pair as -1e9.
        accumulate: If False, the logits are the initial ones plus the last agreement alone.
        similarity: The measure of agreement. `"dot"` is a vote's dot product with its output, and `"cosine"`
            is its cosine with the output's sum, where a length counts as at least 1e-8.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).

    Returns:
        The outputs `v [..., J, E]`. With `return_coupling`, the pair of `v` and the couplings `[..., I, J]`.

    Examples:
        >>> u, weight = torch.randn(2, 32, 8), torch.randn(32, 10, 16, 8)
        >>> dynamic_routing(u, weight).shape
        torch.Size([2, 10, 16])
        >>> v, c = dynamic_routing(u, weight, coupling=torch.sigmoid, return_coupling=True)
        >>> c.shape
        torch.Size([2, 32, 10])
    """
    tensors = Tensors(u, weight, bias, logits, input_mask, output_mask)
    options = Rule(
        iterations, softmax_over, mask_after_softmax, detach, leaky, activation, squash_k, eps,
        return_coupling, batch_mean, coupling, accumulate, similarity,
    )  # fmt: skip
    return route(tensors, check_routing(tensors, options), backend)


@overload
def route_votes(
    votes: Tensor,
    iterations: int = ...,
    *,
    return_coupling: Literal[False] = ...,
    **options: "Unpack[_Keywords]",
) -> Tensor: ...
@overload
def route_votes(
    votes: Tensor, iterations: int = ..., *, return_coupling: Literal[True], **options: "Unpack[_Keywords]"
) -> tuple[Tensor, Tensor]: ...
@overload
def route_votes(
    votes: Tensor, iterations: int = ..., *, return_coupling: bool, **options: "Unpack[_Keywords]"
) -> Tensor | tuple[Tensor, Tensor]: ...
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
    similarity: str = "dot",
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Run `dynamic_routing` on votes that you have computed yourself.

    Args:
        votes: Each input's vote for each output, `[..., I, J, E]`.
        iterations: How many times the outputs are computed.
        bias: `[J, E]`, added to the weighted sum of votes in every iteration.
        logits: Initial logits that broadcast to `[..., I, J]` and may hold `-inf`. The default is zeros.
        input_mask: Boolean `[..., I]`. An input marked False has no effect, even if it is NaN.
        mask_after_softmax: Let masked inputs take part in the softmax, and zero their couplings after it.
            They must then be finite.
        output_mask: Boolean `[..., J]`. An output marked False is left out of the softmax, and is zero.
        softmax_over: `"outputs"` or `"inputs"`, the axis along which the couplings sum to 1.
        detach: If True, the votes get a gradient only from the last iteration, but a bias and initial logits
            get one from all. With `"agreement"`, no gradient passes through the agreement, so everything gets
            only the last iteration's.
        leaky: Add one zero logit to the softmax, which stands for "none of the above".
        activation: `"squash"`, `"exponential"`, any function of the sums `[..., J, E]`, or None to return the
            last sum unsquashed.
        squash_k: The constant in the squash's denominator; see `squash`.
        eps: Added to the squared length before its square root is taken.
        return_coupling: Also return the last couplings.
        batch_mean: Update every sample's logits by the mean agreement of the batch.
        coupling: A function that replaces the softmax. It maps logits `[..., I, J]`, in float32 or float64,
            to couplings of the same shape. It sees a masked pair as -1e9.
        accumulate: If False, the logits are the initial ones plus the last agreement alone.
        similarity: The measure of agreement. `"dot"` is a vote's dot product with its output, and `"cosine"`
            is its cosine with the output's sum, where a length counts as at least 1e-8.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).

    Returns:
        The outputs `v [..., J, E]`. With `return_coupling`, the pair of `v` and the couplings `[..., I, J]`.

    Examples:
        >>> route_votes(torch.randn(2, 32, 10, 16)).shape
        torch.Size([2, 10, 16])
    """
    tensors = Tensors(votes, None, bias, logits, input_mask, output_mask)
    options = Rule(
        iterations, softmax_over, mask_after_softmax, detach, leaky, activation, squash_k, eps,
        return_coupling, batch_mean, coupling, accumulate, similarity,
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
    """Shrink vectors to lengths below 1, and keep their directions.

    With `q = |s|²` and `n = sqrt(q + eps)`, the result is `q / (squash_k + q) · s / n`, or
    `(1 - exp(-n)) · s / n` for the exponential squash. Zero gives zero and finite derivatives, even with
    `eps=0`.

    Args:
        s: A tensor of any shape.
        dim: The axis along which the vectors lie.
        activation: `"squash"` or `"exponential"`.
        squash_k: The squared length at which the result has length ½.
        eps: Added to the squared length before its square root is taken.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).

    Returns:
        A tensor of the shape and dtype of `s`.

    Examples:
        >>> squash(torch.tensor([3.0, 4.0]))
        tensor([0.5769, 0.7692])
    """
    options = squash_op.checked_options((s,), (activation, squash_k, eps, dim))
    if not runs_natively(s, backend):
        return reference.squash(s, dim, activation=activation, squash_k=squash_k, eps=eps)
    return squash_op.squash(s, options)


@fx_leaf
def vote_transform(
    u: Tensor, weight: Tensor, c: Tensor, *, matrix_pose: bool = False, backend: str = "auto"
) -> Tensor:
    """Sum each output's votes `weight[i, j] @ u[..., i, :]`, weighted by the couplings.

    Args:
        u: Input capsules, `[..., I, D]`.
        weight: Vote matrices, `[I or 1, J or 1, E, D]`, or `[I or 1, J or 1, P, P]` with `matrix_pose`.
        c: Couplings that broadcast to `[..., I, J]`.
        matrix_pose: Read each input as a row-major P×P matrix, which a P×P weight multiplies from the right.
            Then D = E = P².
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).

    Returns:
        The sums, `[..., J, E]`.

    Examples:
        >>> u, weight = torch.randn(2, 32, 8), torch.randn(32, 10, 16, 8)
        >>> vote_transform(u, weight, torch.rand(2, 32, 10)).shape
        torch.Size([2, 10, 16])
    """
    sizes, dtype, too_large = check_transform((u, weight, c), (matrix_pose,))
    if not runs_natively(u, backend, too_large):
        return reference.vote_transform(u, weight, c, matrix_pose=matrix_pose)
    return blocks.transform(u, weight, c, sizes, matrix_pose, dtype)


@fx_leaf
def agreement(
    u: Tensor, weight: Tensor, x: Tensor, *, matrix_pose: bool = False, backend: str = "auto"
) -> Tensor:
    """Take the dot product of each vote `weight[i, j] @ u[..., i, :]` with a vector for its output.

    Args:
        u: Input capsules, `[..., I, D]`.
        weight: Vote matrices, `[I or 1, J or 1, E, D]`, or `[I or 1, J or 1, P, P]` with `matrix_pose`.
        x: A vector for each output, `[..., J, E]`.
        matrix_pose: Read each input as a row-major P×P matrix, which a P×P weight multiplies from the right.
            Then D = E = P².
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).

    Returns:
        The dot products, `[..., I, J]`.

    Examples:
        >>> u, weight = torch.randn(2, 32, 8), torch.randn(32, 10, 16, 8)
        >>> agreement(u, weight, torch.randn(2, 10, 16)).shape
        torch.Size([2, 32, 10])
    """
    sizes, dtype, too_large = check_agreement((u, weight, x), (matrix_pose,))
    if not runs_natively(u, backend, too_large):
        return reference.agreement(u, weight, x, matrix_pose=matrix_pose)
    return blocks.agreement(u, weight, x, sizes, matrix_pose, dtype)


@fx_leaf
def squared_vote_lengths(
    u: Tensor, weight: Tensor, *, matrix_pose: bool = False, backend: str = "auto"
) -> Tensor:
    """Compute the squared length of each vote `weight[i, j] @ u[..., i, :]`.

    Args:
        u: Input capsules, `[..., I, D]`.
        weight: Vote matrices, `[I or 1, J or 1, E, D]`, or `[I or 1, J or 1, P, P]` with `matrix_pose`.
        matrix_pose: Read each input as a row-major P×P matrix, which a P×P weight multiplies from the right.
            Then D = E = P².
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).

    Returns:
        The squared lengths, `[..., I, J]`.

    Examples:
        >>> u, weight = torch.randn(2, 32, 8), torch.randn(32, 10, 16, 8)
        >>> squared_vote_lengths(u, weight).shape
        torch.Size([2, 32, 10])
    """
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
    """Turn logits into couplings by a softmax that can leave out inputs and outputs.

    Args:
        logits: `[..., I, J]`.
        input_mask: Boolean `[..., I]`. An input marked False has no effect, even if it is NaN.
        output_mask: Boolean `[..., J]`. An output marked False is left out of the softmax.
        softmax_over: `"outputs"` or `"inputs"`, the axis along which the couplings sum to 1.
        leaky: Add one zero logit to the softmax, which stands for "none of the above".
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).

    Returns:
        Couplings of the shape and dtype of `logits`. A masked pair gets zero, even if the whole softmax is
        masked.

    Examples:
        >>> softmax_coupling(torch.zeros(1, 3), output_mask=torch.tensor([True, False, True]))
        tensor([[0.5000, 0.0000, 0.5000]])
    """
    options = softmax_op.checked_options((logits, input_mask, output_mask), (softmax_over, leaky))
    if not runs_natively(logits, backend):
        return reference.softmax_coupling(
            logits, input_mask=input_mask, output_mask=output_mask, softmax_over=softmax_over, leaky=leaky
        )
    return softmax_op.softmax_coupling(logits, input_mask, output_mask, options)
