"""The windows and checks of the layers that take a signal, an image or a volume of capsules."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hcapsnet_ext.runtime.checks import check_choice, check_count, check_operand, check_tensor

Pair = int | tuple[int, int]
PerAxis = int | tuple[int, ...]
AXIS_NAMES = {1: "L", 2: "H, W", 3: "Z, H, W"}  # by the number of spatial axes


def count_axes(kernel_size: Any) -> int:
    """One integer means a square window on an image."""
    axes = len(kernel_size) if isinstance(kernel_size, (tuple, list)) else 2
    if axes not in AXIS_NAMES:
        raise ValueError(f"kernel_size must be an integer or a tuple of one to three, got {kernel_size!r}")
    return axes


def per_axis(name: str, value: Any, minimum: int, axes: int) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, (tuple, list)) else (value,) * axes
    if len(sizes) != axes:
        raise ValueError(f"{name} must be an integer, or {axes} for a window of {axes} axes, got {value!r}")
    for size in sizes:
        check_count(name, size, minimum)
    return tuple(map(int, sizes))


def pair(name: str, value: Any, minimum: int) -> tuple[int, int]:
    rows, columns = per_axis(name, value, minimum, 2)
    return rows, columns


def margins_of(padding: Sequence[int] | str, span: Sequence[int], stride: Sequence[int]) -> tuple[int, ...]:
    """A convolution's padding as `F.pad` takes it, from the last axis to the first."""
    if isinstance(padding, str):
        check_choice("padding", padding, ("same", "valid"))
        if padding == "same" and max(stride) > 1:
            raise ValueError(f'padding="same" needs stride 1, got {stride}')
        totals = [size - 1 if padding == "same" else 0 for size in span]
    else:
        totals = [2 * size for size in padding]
    return tuple(side for total in reversed(totals) for side in (total // 2, total - total // 2))


def kernel_advice(axes: int) -> str:
    """What to tell someone whose input has this many spatial axes, if the window has another number."""
    return f". For such input, give kernel_size as a tuple like {(3,) * axes}" if axes in AXIS_NAMES else ""


def check_map(
    capsules: Tensor, channels: int | None, dim: int, span: Sequence[int], margins: Sequence[int]
) -> None:
    check_tensor("capsules", capsules)
    shape, axes = capsules.shape, len(span)
    if len(shape) != axes + 3 or (channels and shape[1] != channels) or shape[-1] != dim:
        raise ValueError(map_message(capsules, channels, dim, axes))
    for axis, size in enumerate(span):
        if shape[2 + axis] + margins[-2 * axis - 2] + margins[-2 * axis - 1] < size:
            raise ValueError(f"capsules of shape {list(shape)} are too small for a window that spans {span}")


def map_message(capsules: Tensor, channels: int | None, dim: int, axes: int) -> str:
    wanted = f"[B, {channels or 'T'}, {AXIS_NAMES[axes]}, {dim}]"
    return f"capsules must have shape {wanted}, got {list(capsules.shape)}"


def check_activations(activations: Tensor, capsules: Tensor) -> None:
    check_operand("activations", activations, "capsules", capsules)
    if activations.shape != capsules.shape[:-1]:
        raise ValueError(
            f"activations must have shape {list(capsules.shape[:-1])}, got {list(activations.shape)}"
        )
