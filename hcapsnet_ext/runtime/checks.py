"""The parts of every function's argument checks. The kernels take raw pointers, so nothing goes unchecked.

A wrong type or dtype is a TypeError; a wrong shape, device or value is a ValueError. No check reads a
tensor's contents, so none synchronises a GPU or breaks a compiled graph.
"""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from hcapsnet_ext.runtime.precision import FLOAT_DTYPES, HALF_DTYPES, autocast_applies

BACKENDS = ("auto", "native", "reference")
ACTIVATIONS = ("squash", "exponential")
SOFTMAX_AXES = {"outputs": -1, "inputs": -2}
MAX_ITERATIONS = 1_000_000


def check_count(name: str, value: int, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")


def check_iterations(iterations: int) -> None:
    check_count("iterations", iterations)
    if iterations > MAX_ITERATIONS:
        raise ValueError(f"iterations must be at most {MAX_ITERATIONS:,}, got {iterations}")


def check_non_negative(name: str, value: float) -> None:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool) and (isinstance(value, Tensor) or value not in (0, 1)):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")


def check_float(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {tensor.dtype}")


def check_device(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    if tensor.device != first.device:
        raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")


def check_operand(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    check_float(name, tensor)
    check_device(name, tensor, first_name, first)
    dtype = tensor.dtype
    if dtype == first.dtype or (dtype == torch.float32 and first.dtype in HALF_DTYPES):
        return
    if dtype == torch.float64 or not autocast_applies(first):
        raise TypeError(f"{name} is {dtype}, but {first_name} is {first.dtype}")


def broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    if len(shape) > len(target):
        return False
    return all(shape[-axis] == 1 or shape[-axis] == target[-axis] for axis in range(1, len(shape) + 1))


def check_mask(name: str, mask: Tensor, target: tuple[int, ...], first_name: str, first: Tensor) -> None:
    check_tensor(name, mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"{name} must be a bool tensor (True keeps a capsule), got {mask.dtype}")
    check_device(name, mask, first_name, first)
    if mask.dim() == 0 or mask.shape[-1] != target[-1] or not broadcasts(mask.shape, target):
        raise ValueError(
            f"{name} must have shape {list(target)}, or broadcast to it over the batch, "
            f"got {list(mask.shape)}"
        )


def kernel_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """The dtypes that a kernel converts to and from this one: all those of one arithmetic."""
    return (torch.float64,) if dtype == torch.float64 else (torch.float32, *HALF_DTYPES)


def expect(
    name: str, tensor: Tensor, shape: Sequence[int], dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    """An operator's own check, for callers that pass the public functions by, such as an exported program."""
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")
