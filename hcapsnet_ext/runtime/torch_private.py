"""Every private name of torch that the library uses. Each is looked up once, and any may be missing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

Function = TypeVar("Function", bound=Callable)

TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"
_USUAL_KEYS = (
    "CPU",
    "CUDA",
    "AutogradCPU",
    "AutocastCPU",
    "AutocastCUDA",
    "ADInplaceOrView",
    "BackendSelect",
)
# Without one of these, calls go to the reference.
FOR_OPERATORS = (
    "_C._AutoDispatchBelowAutograd",
    "_C._are_functorch_transforms_active",
    f"_C.DispatchKey.{TRANSFORMS_KEY}",
    "autograd.forward_ad._current_level",
)
# Without one of these, every call goes through the dispatcher.
FOR_BYPASS = (
    "_C._dispatch_keys",
    "_C._dispatch_tls_local_include_set",
    "_C.DispatchKeySet.raw_repr",
    "autograd.profiler._is_profiler_enabled",
    *(f"_C.DispatchKey.{key}" for key in _USUAL_KEYS),
)


def _missing(names: Sequence[str]) -> list[str]:
    def find(name: str) -> Any:
        found: Any = torch
        for part in name.split("."):
            found = getattr(found, part, None)
        return found

    return [f"torch.{name}" for name in names if find(name) is None]


def _unusual_keys() -> int:
    keys = (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)).raw_repr() for key in _USUAL_KEYS)
    return ~functools.reduce(int.__or__, keys)


_lacking = ", ".join(_missing(FOR_OPERATORS))
failure = _lacking and f"torch {torch.__version__} lacks {_lacking}; update hcapsnet, or use an older torch"
_has_bypass = not failure and not _missing(FOR_BYPASS)
_UNUSUAL_KEYS = _unusual_keys() if _has_bypass else 0


_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_is_compiling, _has_torch_function = torch.compiler.is_compiling, torch.overrides.has_torch_function


def below_autograd() -> Any:
    """A context in which an operator runs without recording itself."""
    return torch._C._AutoDispatchBelowAutograd()


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, as under torch.func.jvp."""
    return forward_ad._current_level >= 0


def in_transform() -> bool:
    """Whether a transform of torch.func, such as vmap, is running."""
    return torch._C._are_functorch_transforms_active()


def describe_plain(tensors: Sequence[Any]) -> tuple[Any, ...] | None:
    """All of the tensors but their values, if the dispatcher would add only time to a call. Else None.

    That holds for ordinary tensors, with no tracer, transform, mode or profiler watching. The dispatcher
    takes longer than a tiny call's kernels.
    """
    if _is_compiling() or not _has_bypass or profiler._is_profiler_enabled or forward_ad._current_level >= 0:
        return None
    if _has_torch_function(tensors) or torch._C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS:
        return None
    described: list[Any] = []
    for x in tensors:
        if x is None:
            described.append(None)
        elif type(x) not in _PLAIN_TYPES or torch._C._dispatch_keys(x).raw_repr() & _UNUSUAL_KEYS:
            return None
        else:
            described.append((x.shape, x.stride(), x.dtype, x.device))
    return tuple(described)


def run_while_tracing(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without the seconds that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
