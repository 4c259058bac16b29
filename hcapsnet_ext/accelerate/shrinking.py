"""Smaller calls than the example, on which a search is quick. The rule must then cover the example too."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from hcapsnet_ext.accelerate.finding import Call
from hcapsnet_ext.accelerate.isolation import cloned, float64_copy, map_tensors, tensors_in, widened

Shrink = Callable[[Call], Call]
_VOTE_AXES = 4  # A convolution leaves its positions after [B, I, J, E].


def with_batch(call: Call, size: int) -> Call:
    """The call with another length of axis 0, in the first tensor and in all that share its length."""
    tensors = {
        name: value for name, value in call.arguments.items() if torch.is_tensor(value) and value.dim()
    }
    length = len(next(iter(tensors.values()), ()))
    rows = [row % length for row in range(size)] if length else []
    return call.given({name: value[rows] for name, value in tensors.items() if len(value) == length})


def shrink_for(layer: nn.Module, call: Call) -> Shrink:
    """Two samples, and few positions if the layer routes each position alone."""
    if _routes_positions_alone(layer, call):
        return lambda call: with_batch(_with_positions(call, 2), 2)
    return lambda call: with_batch(call, 2)


def _with_positions(call: Call, side: int) -> Call:
    arguments = map_tensors(lambda tensor: _corner(tensor, tensor.dim() - _VOTE_AXES, side), call.arguments)
    return Call(arguments, call.positional)


def _corner(tensor: Tensor, axes: int, side: int) -> Tensor:
    cuts = (slice(None),) * (tensor.dim() - axes) + (slice(side),) * axes
    return tensor[cuts].contiguous() if axes > 0 else tensor


@torch.no_grad()
def _routes_positions_alone(layer: nn.Module, call: Call) -> bool:
    axes = max((tensor.dim() for tensor in tensors_in(call.arguments)), default=0) - _VOTE_AXES
    if axes < 1:
        return False

    def result(side: int) -> Tensor:
        arguments = cloned(map_tensors(widened, _with_positions(call, side).arguments))
        return tensors_in(Call(arguments, call.positional).run(float64_copy(layer).forward))[0]

    try:
        larger, smaller = result(3), result(2)
        return smaller.shape != larger.shape and torch.allclose(_corner(larger, axes, 2), smaller)
    except Exception:  # The last axes are not positions.
        return False
