"""Records the operations that a layer runs, and finds those whose effect a probe could miss.

Random probes tell smooth functions apart. They cannot do so for a clamp or a branch on a value, which may act
only beyond the largest probe, so a layer may apply only the operations that are listed here.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hcapsnet_ext.accelerate.isolation import map_tensors, tensors_in

LARGEST_EPSILON = 1e-4


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


ARITHMETIC = _words(
    """add sub subtract mul multiply div divide truediv true_divide neg negative reciprocal pow square sqrt
    rsqrt exp expm1 log sigmoid softmax log_softmax logsumexp sum mean norm vector_norm matmul mm bmm mv dot
    vecdot einsum tensordot linear addmm baddbmm addcmul layer_norm"""
)
_MOVES = _words("to cuda cpu")
_REARRANGING = _MOVES | _words(
    """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose t T mT swapaxes
    swapdims movedim moveaxis expand expand_as broadcast_to broadcast_tensors repeat tile repeat_interleave
    cat concat concatenate stack split chunk unbind narrow select index_select getitem setitem iter pad
    contiguous clone copy detach data requires_grad type type_as float double where masked_fill zero fill"""
)
_SELECTING = _words("detach data getitem setitem narrow")
_SHAPE_ONLY = _words(
    """shape size dim ndim ndimension numel nelement len dtype device get_device is_cuda is_cpu is_contiguous
    is_floating_point stride new new_zeros new_ones new_full new_empty new_tensor zeros_like ones_like
    full_like empty_like"""
)
_READS_VALUES = _words("item bool_value int_value float_value index_value tolist numpy array equal allclose")
_RANDOM = re.compile(r"rand|dropout|bernoulli|normal$|uniform|multinomial|poisson|gumbel|exponential")


class Operation(NamedTuple):
    name: str
    constants: tuple[float, ...]  # the plain numbers in its arithmetic
    shape: tuple[int, ...]  # of its result, or of the part that it writes


def name_of(function: Callable) -> str:
    """One name for all forms of an operation: "add" for `torch.add`, `add_`, `+` and `+=`."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return function.__self__.__name__  # type: ignore[attr-defined]
    if name in ("__bool__", "__int__", "__float__", "__index__"):
        return f"{name.strip('_')}_value"
    name = re.sub(r"^__[ri](add|sub|mul|div|truediv|pow|matmul)__$", r"\1", name)
    return name.strip("_").removeprefix("linalg_").replace("rsub", "sub")


def computations(operations: list[Operation]) -> list[Operation]:
    """The operations that decide the numbers, without those that only move or reshape them."""
    return [each for each in operations if each.name in ARITHMETIC or each.name in _SELECTING]


class InFloat64(TorchFunctionMode):
    """Keeps a layer in float64 even where it asks for float32 by name."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.float:
            return args[0].double()
        args = [_wider(value) for value in args]
        return function(*args, **{name: _wider(value) for name, value in (kwargs or {}).items()})


def _wider(value: Any) -> Any:
    return torch.float64 if value is torch.float32 or value is torch.FloatTensor else value


class WithoutEpsilons(TorchFunctionMode):
    """Drops the small constants that guard a division, so that the rest can be compared exactly."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(function) == "add":
            args = [0.0 if isinstance(each, float) and 0 < each <= LARGEST_EPSILON else each for each in args]
        return function(*args, **(kwargs or {}))


class OnMeta(TorchFunctionMode):
    """Runs a layer on shapes alone, whatever devices it names."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(lambda tensor: tensor.to("meta"), (args, kwargs or {}))
        if name_of(function) in _MOVES:
            return args[0]
        with torch.device("meta"):
            return function(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))


class Recorder(TorchFunctionMode):
    """Lists operations, and follows which tensors depend on the values of the ``sources``."""

    def __init__(self, sources: Iterable[Tensor] = (), limit: int | None = None) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.unsafe: list[str] = []
        self.draws: list[Tensor] = []  # of `torch.randn`
        self.seen: set[int] = set()  # the `memory_of` each tensor that an operation was given
        self.used: set[int] = set()  # of those whose values it needed
        self.operand_count = 0
        self._dependent = _by_memory(sources)  # kept, so that no address is reused
        self._limit = limit

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        result = function(*args, **kwargs)
        operands = tensors_in((args, kwargs))
        given = set(_by_memory(operands))
        self.seen |= given
        if name in _SHAPE_ONLY or (name == "type" and isinstance(result, str)):
            return result
        self.used |= given
        self.operand_count += len(operands)
        written = args[0][args[1]] if name == "setitem" and not tensors_in(args[1]) else result
        shape = tuple(written.shape) if isinstance(written, Tensor) else ()
        self.operations.append(Operation(name, _constants(name, args, kwargs), shape))
        if self._limit is not None and len(self.operations) > self._limit:
            raise RuntimeError("too many operations")
        depends = not given.isdisjoint(self._dependent)
        if name == "randn" and "generator" not in kwargs:
            self.draws.append(result)
            depends = True
        elif "dropout" in name and torch.is_tensor(result) and _drops_nothing(args, kwargs):
            pass
        elif name in _READS_VALUES or _RANDOM.search(name) or (depends and not _is_safe(name, args, kwargs)):
            self.unsafe.append(name.removesuffix("_value"))
        elif depends and isinstance(result, Tensor) and not result.is_floating_point():
            self.unsafe.append(name)  # A conversion to bool or int is a comparison or a rounding.
        if depends:
            changed = args[0] if name == "setitem" else result
            self._dependent |= _by_memory(tensors_in(changed))
        return result


def memory_of(tensor: Tensor) -> int:
    """Identifies a tensor's numbers, which a view or a `Variable` shares with it."""
    return tensor.untyped_storage().data_ptr()


def _by_memory(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    return {memory_of(tensor): tensor for tensor in tensors if not tensor.is_meta}


def _constants(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[float, ...]:
    if name not in ("add", "sub", "mul", "div", "truediv", "pow", "layer_norm"):
        return ()
    return tuple(float(value) for value in (*args, *kwargs.values()) if isinstance(value, int | float))


def _drops_nothing(args: Any, kwargs: dict[str, Any]) -> bool:
    options = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
    return options.get("p") == 0 or options.get("training") is False


def _is_safe(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in ("clamp", "clip", "clamp_min"):  # as a guard against dividing by zero
        bounds = dict(zip(("input", "min", "max"), args, strict=False)) | kwargs
        lowest = bounds.get("min")
        return bounds.get("max") is None and isinstance(lowest, float) and 0 < lowest <= 1e-7
    if name in ("normalize", "cosine_similarity"):
        return kwargs.get("eps", args[3] if len(args) > 3 else 0) <= 1e-7
    if name in ("max", "amax"):  # along an axis, as in a softmax that is written out
        return len(tensors_in((args, kwargs))) == 1
    return name in ARITHMETIC or name in _REARRANGING
