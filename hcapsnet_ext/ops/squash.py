"""The activation's two operators."""

from numbers import Integral
from typing import Any, NamedTuple

from torch import Tensor

from hcapsnet_ext import reference
from hcapsnet_ext.ops import axis
from hcapsnet_ext.runtime import binary, cache
from hcapsnet_ext.runtime.checks import ACTIVATIONS, check_choice, check_float, check_non_negative
from hcapsnet_ext.runtime.derivatives import gradient_of_backward
from hcapsnet_ext.runtime.operators import Blank, Operator, Run


class Tensors(NamedTuple):
    s: Tensor


class BackwardTensors(NamedTuple):
    s: Tensor
    grad_v: Tensor


class Options(NamedTuple):
    activation: str
    squash_k: float
    eps: float
    dim: int  # from the end


@cache.by_shapes
def checked_options(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Options:
    (s,), (activation, squash_k, eps, dim) = tensors, options
    check_float("s", s)
    if not isinstance(dim, (int, Integral)):
        raise TypeError(f"dim must be an integer, got {dim!r}")
    if not -s.dim() <= dim < s.dim():
        raise ValueError(f"dim must be an axis of s, which has shape {list(s.shape)}, got {dim}")
    check_choice("activation", activation, ACTIVATIONS)
    check_non_negative("squash_k", squash_k)
    check_non_negative("eps", eps)
    return Options(activation, float(squash_k), float(eps), int(dim) % s.dim() - s.dim())


def squash(s: Tensor, options: Options) -> Tensor:
    return forward(Tensors(s), options)[0]


def _describe(tensors: Any, options: Options) -> list[Blank]:
    check_choice("activation", options.activation, ACTIVATIONS)
    return axis.describe(tensors, options.dim)


def _prepare(tensors: Any, options: Options) -> Run:
    activation = (binary.ACTIVATIONS[options.activation], options.squash_k, options.eps)
    return axis.prepare("squash", tensors, options.dim, activation=activation)


def _first_derivative(saved: Any, wanted: Any, upstream: Any, options: Options) -> dict[str, Tensor]:
    return {} if upstream[0] is None else {"s": backward(BackwardTensors(*saved, *upstream), options)[0]}


def _second_derivative(saved: Any, wanted: Any, upstream: Any, options: Options) -> dict[str, Tensor]:
    def replay(s: Tensor) -> tuple[Tensor]:
        return (reference.squash(s, **options._asdict()),)

    if upstream[0] is None:
        return {}
    by_s, by_grad_v = gradient_of_backward(replay, saved[:1], [0], saved[1:], upstream)
    return {"s": by_s, "grad_v": by_grad_v}


forward: Operator = Operator(
    'squash(Tensor s, str activation, float squash_k, float eps, int dim=-1, str build="") -> Tensor',
    (Tensors, Options),
    describe=_describe,
    prepare=_prepare,
    saves=lambda tensors, results: tensors,
    backward=_first_derivative,
    vmap=lambda *arguments: axis.map_rule(forward, *arguments),
)

backward: Operator = Operator(
    """squash_backward(
        Tensor s, Tensor grad_v, str activation, float squash_k, float eps, int dim=-1, str build=""
    ) -> Tensor""",
    (BackwardTensors, Options),
    describe=_describe,
    prepare=_prepare,
    saves=lambda tensors, results: tensors,
    backward=_second_derivative,
    vmap=lambda *arguments: axis.map_rule(backward, *arguments),
)
