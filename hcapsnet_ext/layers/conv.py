"""Local routing with weights shared between positions."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hcapsnet_ext.layers.maps import (
    PerAxis,
    check_activations,
    check_map,
    count_axes,
    kernel_advice,
    map_message,
    margins_of,
    per_axis,
)
from hcapsnet_ext.layers.routed import RoutedLayer, wants_coupling
from hcapsnet_ext.layers.routing import RoutingCapsules
from hcapsnet_ext.runtime.checks import check_count, check_tensor
from hcapsnet_ext.runtime.tracing import fx_leaf

# The span, stride and dilation by axis, then the margins as `F.pad` takes them.
Window = Sequence[Sequence[int]]
_NO_WEIGHT = (
    "ConvCapsules keeps its weight in its routing layer. Use conv.routing.weight, and give conv.routing to "
    "functions such as prune and weight_norm"
)


class ConvCapsules(nn.Module):
    """Route each window of a signal, an image or a volume of capsules to one position of the output.

    All positions share one layer, the attribute `routing`, which holds the parameters. Its inputs are ordered
    by their position in the window, row by row, and then by type.

    Args:
        in_channels: The number of capsule types in the input.
        in_dim: An input's dimension, D.
        out_channels: The number of capsule types in the output.
        out_dim: An output's dimension, E.
        kernel_size: An integer or a pair for an image, a tuple like `(3,)` for a signal, or one like
            `(3, 3, 3)` for a volume.
        stride: The step between windows.
        padding: A size for each side, `"same"` or `"valid"`. Padding takes no part in the routing.
        dilation: The step between the positions of a window.
        routing: A fully connected layer's class, such as `KMeansCapsules`, `EMCapsules` or a subclass of
            `RuleLayer`, or a layer that is already built.
        **options: Keywords for the constructor of `routing`, such as `iterations`, `device` and `dtype`.

    Examples:
        >>> ConvCapsules(4, 8, 6, 16, kernel_size=3, padding=1)(torch.randn(2, 4, 5, 5, 8)).shape
        torch.Size([2, 6, 5, 5, 16])
        >>> ConvCapsules(4, 8, 6, 16, kernel_size=(3,), routing=KMeansCapsules)(torch.randn(2, 4, 9, 8)).shape
        torch.Size([2, 6, 7, 16])
    """

    def __init__(
        self,
        in_channels: int,
        in_dim: int,
        out_channels: int,
        out_dim: int | None,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        *,
        routing: type[RoutedLayer] | RoutedLayer = RoutingCapsules,
        **options: Any,
    ) -> None:
        super().__init__()
        check_count("in_channels", in_channels)
        check_count("out_channels", out_channels)
        self.in_channels, self.out_channels = in_channels, out_channels
        axes = count_axes(kernel_size)
        self.kernel_size = per_axis("kernel_size", kernel_size, 1, axes)
        self.stride = per_axis("stride", stride, 1, axes)
        self.dilation = per_axis("dilation", dilation, 1, axes)
        self.padding = padding if isinstance(padding, str) else per_axis("padding", padding, 0, axes)
        self._span = [
            step * (size - 1) + 1 for step, size in zip(self.dilation, self.kernel_size, strict=True)
        ]
        self._margins = margins_of(self.padding, self._span, self.stride)
        window = math.prod(self.kernel_size) * in_channels
        self.routing = _routed_layer(routing, (window, in_dim, out_channels, out_dim), options)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(_NO_WEIGHT)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":  # which would otherwise become a parameter that nothing uses
            raise AttributeError(_NO_WEIGHT)
        super().__setattr__(name, value)

    def forward(
        self, capsules: Tensor, activations: Tensor | None = None, *, return_coupling: bool | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        """Route each window of a map. `*size` stands for its one, two or three spatial axes.

        Args:
            capsules: Input capsules, `[B, in_channels, *size, D]`.
            activations: Their activations `[B, in_channels, *size]`, if the routing takes them.
            return_coupling: Overrides the layer's own setting for this call.

        Returns:
            The outputs `[B, out_channels, *size', E]`. Their activations `[B, out_channels, *size']` follow
            if the routing has them, and with `return_coupling` the couplings `[B, *size', I, out_channels]`
            come last.
        """
        routing, window = self.routing, (self._span, self.stride, self.dilation, self._margins)
        capsules = _checked_map(capsules, self.in_channels, routing.in_dim, window)
        a = _activation_windows(activations, capsules, window, routing.has_activations)
        wanted = wants_coupling(return_coupling, routing.return_coupling)
        results = routing(
            _windows(capsules, window),
            **({"a": a} if routing.has_activations else {}),
            input_mask=_inside(capsules, window, routing.ignores_zero_inputs, wanted),
            return_coupling=wanted,
        )
        return _as_maps(results, wanted, len(self.kernel_size))

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.routing.in_dim}, {self.out_channels}, {self.routing.out_dim}, "
            f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding!r}, "
            f"dilation={self.dilation}"
        )


def _routed_layer(routing: Any, sizes: tuple[Any, ...], options: dict[str, Any]) -> RoutedLayer:
    if isinstance(routing, type) and issubclass(routing, RoutedLayer):
        return routing(*sizes, **options)
    if not isinstance(routing, RoutedLayer):
        raise TypeError(
            f"routing must be a layer such as RoutingCapsules or a RuleLayer, or its class, got {routing!r}"
        )
    if options:
        raise ValueError(f"routing is already built, so it cannot take {', '.join(options)}")
    found = (routing.in_capsules or sizes[0], routing.in_dim, routing.out_capsules, routing.out_dim)
    if found != sizes:
        raise ValueError(f"routing must have the sizes {sizes} to fit the window, got {found}")
    return routing


@fx_leaf
def _checked_map(capsules: Tensor, channels: int, dim: int, window: Window) -> Tensor:
    check_tensor("capsules", capsules)
    axes, found = len(window[0]), capsules.dim() - 3
    if found != axes:
        advice = kernel_advice(found) if found else ". PrimaryCapsules returns such a map with flatten=False"
        raise ValueError(map_message(capsules, channels, dim, axes) + advice)
    check_map(capsules, channels, dim, window[0], window[-1])
    return capsules


@fx_leaf
def _windows(capsules: Tensor, window: Window) -> Tensor:
    """[B, T, *positions, D] to [B, *windows, a window's positions · T, D]."""
    span, stride, dilation, margins = window
    grid = capsules.movedim(1, -2)
    if any(margins):
        grid = F.pad(grid, (0, 0, 0, 0, *margins))
    taps_by_axis = [
        [
            slice(tap, tap + grid.shape[axis + 1] - size + 1, stride[axis])
            for tap in range(0, size, dilation[axis])
        ]
        for axis, size in enumerate(span)
    ]
    return torch.cat([grid[(slice(None), *taps)] for taps in itertools.product(*taps_by_axis)], dim=-2)


@fx_leaf
def _activation_windows(
    activations: Any, capsules: Tensor, window: Window, are_needed: bool
) -> Tensor | None:
    if not are_needed:
        if activations is not None:
            raise ValueError("activations were given, but this layer's routing takes none")
        return None
    check_activations(activations, capsules)
    return _windows(activations[..., None], window)[..., 0]


@fx_leaf
def _inside(capsules: Tensor, window: Window, ignores_zeros: bool, returns_coupling: bool) -> Tensor | None:
    """The mask of the padding. That is zero, so it needs one only where its couplings count."""
    if not any(window[-1]) or (ignores_zeros and not returns_coupling):
        return None
    return _windows(torch.ones(1, *capsules.shape[1:-1], 1, device=capsules.device), window)[..., 0] > 0


@fx_leaf
def _as_maps(results: Any, has_coupling: bool, axes: int = 2) -> Any:
    """Move the output channels to axis 1, in memory too, as a convolution has them."""
    if isinstance(results, Tensor):
        return results.movedim(axes + 1, 1).contiguous()
    maps, couplings = (results[:-1], results[-1:]) if has_coupling else (results, ())
    return *(None if result is None else _as_maps(result, False, axes) for result in maps), *couplings
