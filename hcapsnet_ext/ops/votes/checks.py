"""Checks of the arguments from which votes are made."""

from typing import NamedTuple

import torch
from torch import Tensor

from hcapsnet_ext.runtime import cache
from hcapsnet_ext.runtime.backend import unsupported_size
from hcapsnet_ext.runtime.checks import broadcasts, check_flag, check_float, check_operand
from hcapsnet_ext.runtime.precision import result_dtype


class Sizes(NamedTuple):
    """The sizes of the votes, with shared axes of the weight resolved."""

    batch: tuple[int, ...]
    in_capsules: int
    in_dim: int
    out_capsules: int
    out_dim: int


def check_votes(u: Tensor, weight: Tensor, matrix_pose: bool = False) -> Sizes:
    check_float("u", u)
    check_flag("matrix_pose", matrix_pose)
    shape = tuple(u.shape)
    if len(shape) < 2 or shape[-2] < 1 or shape[-1] < 1:
        raise ValueError(f"u must have shape [..., I, D] with I and D at least 1, got {list(shape)}")
    in_capsules, in_dim = shape[-2:]
    check_operand("weight", weight, "u", u)
    axes = "[I or 1, J or 1, P, P]" if matrix_pose else "[I or 1, J or 1, E, D]"
    if weight.dim() != 4:
        raise ValueError(f"weight must have shape {axes}, got {list(weight.shape)}")
    weight_inputs, out_capsules, out_dim, weight_dim = weight.shape
    fits = (
        out_dim == weight_dim and weight_dim * weight_dim == in_dim if matrix_pose else weight_dim == in_dim
    )
    if (weight_inputs != 1 and weight_inputs != in_capsules) or not fits:
        width = "P²" if matrix_pose else "D"
        raise ValueError(
            f"weight must have shape {axes} with I = {in_capsules} and {width} = {in_dim}, "
            f"since u has shape {list(shape)}, got {list(weight.shape)}"
        )
    if out_capsules < 1 or out_dim < 1:
        raise ValueError(f"weight must have J and E of at least 1, got shape {list(weight.shape)}")
    return Sizes(shape[:-2], in_capsules, in_dim, out_capsules, in_dim if matrix_pose else out_dim)


def check_plane(name: str, plane: Tensor, sizes: Sizes, first_name: str, first: Tensor) -> None:
    """A tensor with a number for each vote."""
    check_operand(name, plane, first_name, first)
    target = (*sizes.batch, sizes.in_capsules, sizes.out_capsules)
    if not broadcasts(plane.shape, target):
        raise ValueError(f"{name} must broadcast to [..., I, J] = {list(target)}, got {list(plane.shape)}")


def with_outputs_of(tensor: Tensor | None, axis: int, sizes: Sizes) -> Sizes:
    """Where outputs share their weight, another tensor gives J."""
    if (
        sizes.out_capsules == 1
        and isinstance(tensor, Tensor)
        and tensor.dim() >= -axis
        and tensor.shape[axis] > 1
    ):
        return Sizes(sizes.batch, sizes.in_capsules, sizes.in_dim, tensor.shape[axis], sizes.out_dim)
    return sizes


class Checked(NamedTuple):
    """What follows from the shapes of a building block's arguments."""

    sizes: Sizes
    dtype: torch.dtype  # of the result
    too_large: str


def _checked(sizes: Sizes, u: Tensor, weight: Tensor) -> Checked:
    inputs, outputs, out_dim, in_dim = weight.shape
    return Checked(sizes, result_dtype(u), unsupported_size(inputs, outputs, in_dim, out_dim))


@cache.by_shapes
def check_lengths(tensors: tuple[Tensor, Tensor], options: tuple[bool]) -> Checked:
    return _checked(check_votes(*tensors, *options), *tensors)


@cache.by_shapes
def check_transform(tensors: tuple[Tensor, Tensor, Tensor], options: tuple[bool]) -> Checked:
    u, weight, c = tensors
    sizes = with_outputs_of(c, -1, check_votes(u, weight, *options))
    check_plane("c", c, sizes, "u", u)
    return _checked(sizes, u, weight)


@cache.by_shapes
def check_agreement(tensors: tuple[Tensor, Tensor, Tensor], options: tuple[bool]) -> Checked:
    u, weight, x = tensors
    sizes = with_outputs_of(x, -2, check_votes(u, weight, *options))
    check_operand("x", x, "u", u)
    target = (*sizes.batch, sizes.out_capsules, sizes.out_dim)
    if x.dim() < 1 or x.shape[-1] != sizes.out_dim or not broadcasts(x.shape, target):
        raise ValueError(
            f"x must have shape [..., J, E] = {list(target)}, or broadcast to it, got {list(x.shape)}"
        )
    return _checked(sizes, u, weight)
