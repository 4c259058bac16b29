"""Which dtype routing computes in, and which it returns."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (torch.float32, *HALF_DTYPES, torch.float64)


def device_type_of(tensor: Tensor) -> str:
    return "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type  # the last is slow


def autocast_applies(tensor: Tensor) -> bool:
    """Whether autocast is on for this tensor. As elsewhere in PyTorch, it leaves float64 alone."""
    device_type = device_type_of(tensor)
    if device_type in ("meta", "lazy") or tensor.dtype == torch.float64:  # those devices have no autocast
        return False
    return torch.is_autocast_enabled(device_type)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type_of(tensor)) if autocast_applies(tensor) else None


def result_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of a routing call's results, given its first argument."""
    return autocast_dtype(tensor) or tensor.dtype


def widen(tensor: Tensor) -> Tensor:
    """Half precision becomes float32, in which sums of squares and large logits fit."""
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def without_autocast(tensor: Tensor) -> AbstractContextManager:
    """A context in which products of this tensor keep their dtype."""
    return torch.autocast(tensor.device.type, enabled=False) if autocast_applies(tensor) else nullcontext()


def in_full_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run a function of u and other tensors in float32 at least, and round only its results."""

    def widened(value: Any) -> Any:
        return widen(value) if isinstance(value, Tensor) else value

    @functools.wraps(function)
    def run(u: Tensor, *arguments: Any, **keywords: Any) -> Any:
        dtype = result_dtype(u)
        with without_autocast(u):
            results = function(
                widen(u), *map(widened, arguments), **{name: widened(x) for name, x in keywords.items()}
            )
        if isinstance(results, Tensor):
            return results.to(dtype).contiguous()
        return tuple(None if result is None else result.to(dtype).contiguous() for result in results)

    return run


def arithmetic(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which results of this dtype are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def user_allows_tf32() -> bool:
    """Whether a GPU may round the operands of float32 products."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
