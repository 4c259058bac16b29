"""EM routing in plain PyTorch, and the constants of its published variants."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hcapsnet_ext.reference.blocks import stored_votes
from hcapsnet_ext.runtime.precision import result_dtype, widen

Pair = tuple[int, int]


class Variant(NamedTuple):
    epsilon: float  # guards the divisions, and is the variance's floor unless another is given
    activation_floor: float
    windows_compete: bool
    anneals: bool


VARIANTS = {
    "gritzman": Variant(1e-9, 1e-9, windows_compete=True, anneals=True),
    "hahn": Variant(1e-12, 0.0, windows_compete=False, anneals=True),
    "yang": Variant(1e-8, 0.0, windows_compete=False, anneals=False),
}


def first_coupling(variant: str, outputs: int) -> float:
    """Where windows do not compete."""
    return 1.0 if variant == "hahn" else 1 / outputs


def cost_scale(variant: str, inputs: int, outputs: int) -> float:
    return 100 * outputs / inputs if variant == "gritzman" else 1.0


def annealing(variant: str, iteration: int) -> float:
    """The share of the inverse temperature that applies in an iteration, counted from 0."""
    return 1 - VARIANTS[variant].anneals * 0.95 ** (iteration + 1)


def input_weights(variant: str, a: Tensor) -> Tensor:
    """Yang divides each a·c by its sum over the outputs, which all but cancels the activation."""
    if variant != "yang":
        return a
    epsilon = VARIANTS[variant].epsilon
    # Two forms of one number: each has the accurate derivative on its side.
    return torch.where(a < epsilon, a / (a.clamp(min=0) + epsilon), 1 - epsilon / (a + epsilon))


def coordinates(variant: str, height: int, width: int, row: int, components: int, like: Tensor) -> Tensor:
    """What class capsules add to the votes of each position, as [H·W, components]."""
    centre = 0.0 if variant == "yang" else 0.5
    y, x = ((torch.arange(n, device=like.device, dtype=like.dtype) + centre) / n for n in (height, width))
    y_at, x_at = (0, 1) if variant == "yang" or row == components else (2 * row - 1, row - 1)
    places = torch.arange(components, device=like.device)
    return (y[:, None, None] * (places == y_at) + x[:, None] * (places == x_at)).flatten(0, 1)


def em_routing(
    u: Tensor,
    a: Tensor,
    weight: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    iterations: int = 3,
    *,
    matrix_pose: bool = True,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Route u [..., I, D] with activations a [..., I] to v [..., J, E] and act [..., J]."""
    votes = stored_votes(u, weight, matrix_pose=matrix_pose)
    return _fit_mixture(votes, a, beta_u, beta_a, iterations, result_dtype(u), **options)


def class_em_routing(
    u: Tensor,
    a: Tensor,
    weight: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    iterations: int = 3,
    *,
    matrix_pose: bool = True,
    add_coordinates: bool = True,
    variant: str = "gritzman",
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Route a whole map u [B, H, W, T, D], whose positions share their weights."""
    votes = stored_votes(u, weight, matrix_pose=matrix_pose).flatten(1, 2)
    if add_coordinates:
        added = coordinates(variant, u.shape[1], u.shape[2], weight.shape[2], votes.shape[-1], votes)
        votes = votes + added[:, None, None]
    return _fit_mixture(
        votes.flatten(1, 2),
        a.flatten(1),
        beta_u,
        beta_a,
        iterations,
        result_dtype(u),
        variant=variant,
        **options,
    )


def conv_em_routing(
    u: Tensor,
    a: Tensor,
    weight: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    iterations: int = 3,
    *,
    kernel_size: int | Pair,
    stride: int | Pair = 1,
    matrix_pose: bool = True,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Route each window of a map u [B, H, W, T, D]. Its inputs are ordered by row, column and type."""
    members = torch.arange(math.prod(a.shape[1:]), device=a.device).view(a.shape[1:])
    for axis, (size, step) in enumerate(zip(as_pair(kernel_size), as_pair(stride), strict=True)):
        members = members.unfold(axis, size, step)
    members = members.permute(0, 1, 3, 4, 2).flatten(2)  # [H', W', I]

    def over_windows(values: Tensor, reduction: str) -> Tensor:
        """Combine the values [B, H', W', I] of each capsule's windows, and give each window the result."""
        flat = values.flatten(1)
        start = flat.new_full(a.flatten(1).shape, 0 if reduction == "sum" else -math.inf)
        return start.scatter_reduce(1, members.flatten().expand_as(flat), flat, reduction)[:, members]

    votes = stored_votes(u.flatten(1, 3)[:, members], weight, matrix_pose=matrix_pose)
    return _fit_mixture(
        votes, a.flatten(1)[:, members], beta_u, beta_a, iterations, result_dtype(u), over_windows, **options
    )


def as_pair(value: int | Pair) -> Pair:
    return (value[0], value[1]) if isinstance(value, (tuple, list)) else (value, value)


def _fit_mixture(
    votes: Tensor,
    a: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    iterations: int,
    dtype: torch.dtype,
    over_windows: Callable[[Tensor, str], Tensor] | None = None,
    *,
    variant: str = "gritzman",
    inverse_temperature: float = 0.01,
    variance_floor: float | None = None,
) -> tuple[Tensor, Tensor]:
    epsilon, activation_floor, windows_compete, _ = VARIANTS[variant]
    floor = epsilon if variance_floor is None else variance_floor
    inputs, outputs = votes.shape[-3:-1]
    a = input_weights(variant, widen(a))[..., None]
    a = a * torch.where(a < 0, math.nan, torch.ones_like(a))  # a negative activation has no meaning
    over_windows = over_windows if windows_compete else None
    coupling: Tensor | float = first_coupling(variant, outputs)
    if windows_compete:
        holders = 1 if over_windows is None else over_windows(torch.ones_like(a[..., 0]), "sum")[..., None]
        coupling = 1 / (holders * outputs + epsilon)

    for iteration in range(iterations):
        weights = (a * coupling)[..., None]
        count = weights.sum(-3)
        v = (weights * votes).sum(-3) / (count + epsilon)
        squares = (votes - v[..., None, :, :]).square()
        variance = (weights * squares).sum(-3) / (count + epsilon) + floor
        log_deviation = variance.log() / 2
        cost = cost_scale(variant, inputs, outputs) * (count * (beta_u[:, None] + log_deviation)).sum(-1)
        evidence = inverse_temperature * annealing(variant, iteration) * (beta_a - cost)
        if iteration < iterations - 1:
            log_act = (
                (evidence.sigmoid() + activation_floor).log() if activation_floor else F.logsigmoid(evidence)
            )
            prior = log_act - log_deviation.sum(-1)
            logits = prior[..., None, :] - (squares / variance[..., None, :, :]).sum(-1) / 2
            if over_windows is None:
                coupling = logits.softmax(-1)
            else:
                odds = (logits - over_windows(logits.detach().amax(-1), "amax")[..., None]).exp()
                coupling = odds / over_windows(odds.sum(-1), "sum")[..., None]
    return v.to(dtype), evidence.sigmoid().to(dtype)
