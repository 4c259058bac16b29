"""The couplings' softmax, which may leak, and gives zeros where all logits are -inf."""

from typing import Any, NamedTuple

from torch import Tensor

from hcapsnet_ext.ops import axis
from hcapsnet_ext.reference.blocks import masked_logits
from hcapsnet_ext.runtime import cache
from hcapsnet_ext.runtime.checks import SOFTMAX_AXES, check_choice, check_flag, check_float, check_mask
from hcapsnet_ext.runtime.operators import Operator
from hcapsnet_ext.runtime.precision import widen


class Tensors(NamedTuple):
    logits: Tensor


class Options(NamedTuple):
    dim: int  # from the end
    leaky: bool


class BackwardTensors(NamedTuple):
    coupling: Tensor
    grad: Tensor


class BackwardOptions(NamedTuple):
    dim: int


@cache.by_shapes
def checked_options(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Options:
    (logits, input_mask, output_mask), (softmax_over, leaky) = tensors, options
    check_float("logits", logits)
    if logits.dim() < 2:
        raise ValueError(f"logits must have shape [..., I, J], got {list(logits.shape)}")
    *batch, inputs, outputs = logits.shape
    for name, mask, count in (("input_mask", input_mask, inputs), ("output_mask", output_mask, outputs)):
        if mask is not None:
            check_mask(name, mask, (*batch, count), "logits", logits)
    check_choice("softmax_over", softmax_over, tuple(SOFTMAX_AXES))
    check_flag("leaky", leaky)
    return Options(SOFTMAX_AXES[softmax_over], bool(leaky))


def softmax_coupling(
    logits: Tensor, input_mask: Tensor | None, output_mask: Tensor | None, options: Options
) -> Tensor:
    return forward(Tensors(masked_logits(logits, input_mask, output_mask).contiguous()), options)[0]


def _first_derivative(saved: Any, wanted: Any, upstream: Any, options: Options) -> dict[str, Tensor]:
    if upstream[0] is None:
        return {}
    return {"logits": backward(BackwardTensors(*saved, *upstream), BackwardOptions(options.dim))[0]}


def _second_derivative(saved: Any, wanted: Any, upstream: Any, options: BackwardOptions) -> dict[str, Tensor]:
    """The backward pass is c · (g - Σ c g), which is symmetric in g and what comes from upstream."""
    if upstream[0] is None:
        return {}
    c, g, h = map(widen, (*saved, *upstream))
    by_coupling = h * (g - (c * g).sum(options.dim, keepdim=True)) - g * (c * h).sum(
        options.dim, keepdim=True
    )
    return {"coupling": by_coupling, "grad": backward(BackwardTensors(saved[0], *upstream), options)[0]}


forward: Operator = Operator(
    'softmax(Tensor logits, int dim, bool leaky, str build="") -> Tensor',
    (Tensors, Options),
    describe=lambda tensors, options: axis.describe(tensors, options.dim),
    prepare=lambda tensors, options: axis.prepare("softmax", tensors, options.dim, leaky=options.leaky),
    saves=lambda tensors, results: results,
    backward=_first_derivative,
    vmap=lambda *arguments: axis.map_rule(forward, *arguments),
)

backward: Operator = Operator(
    'softmax_backward(Tensor coupling, Tensor grad, int dim, str build="") -> Tensor',
    (BackwardTensors, BackwardOptions),
    describe=lambda tensors, options: axis.describe(tensors, options.dim),
    prepare=lambda tensors, options: axis.prepare("softmax", tensors, options.dim),
    saves=lambda tensors, results: tensors,
    backward=_second_derivative,
    vmap=lambda *arguments: axis.map_rule(backward, *arguments),
)
