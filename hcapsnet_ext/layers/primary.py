"""The layers that turn a feature map into capsules."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from hcapsnet_ext.functional import squash
from hcapsnet_ext.layers.maps import AXIS_NAMES, PerAxis, count_axes, kernel_advice, per_axis
from hcapsnet_ext.runtime.checks import (
    ACTIVATIONS,
    BACKENDS,
    check_choice,
    check_count,
    check_flag,
    check_non_negative,
    check_tensor,
)
from hcapsnet_ext.runtime.tracing import fx_leaf

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d


class PrimaryCapsules(nn.Module):
    """Group the features of a signal, an image or a volume into squashed capsules.

    `PrimaryCapsules(8)` only groups, as in H-CapsNet. Given `in_channels`, `capsule_types` and `kernel_size`,
    it first applies a convolution, the attribute `conv`, as in Sabour's CapsNet.

    `order` says which numbers form a capsule, and in which order the capsules come:

    - `"channels_last"`: D consecutive channels, ordered by position and then type. Channels-last features are
      not copied.
    - `"type_major"`: D consecutive channels, ordered by type and then position.
    - `"dim_major"`: every T-th channel, as from D parallel convolutions, ordered by type and then position.
    - `"flat"`: D consecutive numbers, as from `features.view(B, -1, D)`.

    Args:
        capsule_dim: The dimension of a capsule, D.
        in_channels: The number of channels in the features.
        capsule_types: The number of capsules at each position, T.
        kernel_size: An integer or a pair for an image, a tuple like `(3,)` for a signal, or one like
            `(3, 3, 3)` for a volume.
        stride: The convolution's stride.
        padding: The convolution's padding.
        order: One of the four names above.
        flatten: If False, keep the spatial axes, as `ConvCapsules` needs.
        activation: `"squash"` or `"exponential"`.
        squash_k: The constant in the squash's denominator; see `squash`.
        eps: Added to the squared length before its square root is taken.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Examples:
        >>> PrimaryCapsules(8)(torch.randn(2, 32, 6, 6)).shape
        torch.Size([2, 144, 8])
        >>> primary = PrimaryCapsules(8, in_channels=1, capsule_types=4, kernel_size=(5,), flatten=False)
        >>> primary(torch.randn(2, 1, 20)).shape
        torch.Size([2, 4, 16, 8])
    """

    flatten = True  # for a layer that was pickled without one

    def __init__(
        self,
        capsule_dim: int = 8,
        *,
        in_channels: int | None = None,
        capsule_types: int | None = None,
        kernel_size: PerAxis | None = None,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        order: str = "channels_last",
        flatten: bool = True,
        activation: str = "squash",
        squash_k: float = 1.0,
        eps: float = 1e-7,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("capsule_dim", capsule_dim)
        check_choice("order", order, ("channels_last", "type_major", "dim_major", "flat"))
        check_choice("activation", activation, ACTIVATIONS)
        check_choice("backend", backend, BACKENDS)
        check_non_negative("squash_k", squash_k)
        check_non_negative("eps", eps)
        check_flag("flatten", flatten)
        if order == "flat" and not flatten:
            raise ValueError('order="flat" mixes positions, so it cannot be given with flatten=False')
        self.capsule_dim, self.order, self.flatten = capsule_dim, order, bool(flatten)
        self.activation, self.squash_k, self.eps, self.backend = activation, squash_k, eps, backend
        self.conv: Convolution | None = None
        if in_channels is not None and capsule_types is not None and kernel_size is not None:
            check_count("in_channels", in_channels)
            check_count("capsule_types", capsule_types)
            self.conv = _convolution(
                in_channels,
                capsule_types * capsule_dim,
                kernel_size,
                stride,
                padding,
                device=device,
                dtype=dtype,
            )
        elif (in_channels, capsule_types, kernel_size, stride, padding) != (None, None, None, 1, 0):
            raise ValueError("a convolution needs all of in_channels, capsule_types and kernel_size")

    def forward(self, features: Tensor) -> Tensor:
        """Make capsules. `*size` stands for one, two or three spatial axes.

        Args:
            features: `[B, C, *size]`.

        Returns:
            Capsules `[B, I, D]`, or `[B, T, *size', D]` if `flatten` is False.
        """
        features = _checked_features(features, None if self.conv is None else _count_axes_of(self.conv))
        if self.conv is not None:
            features = self.conv(features)
        return squash(
            _grouped(features, self.capsule_dim, self.order, self.flatten),
            activation=self.activation,
            squash_k=self.squash_k,
            eps=self.eps,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        shown = f"{self.capsule_dim}, order={self.order!r}, activation={self.activation!r}"
        return shown if self.flatten else f"{shown}, flatten=False"


class PrimaryMatrixCapsules(nn.Module):
    """Turn the features of a signal, an image or a volume into poses and activations for EM routing.

    The convolution `pose` gives each type D consecutive channels, and the convolution `activation` gives the
    logits of the activations.

    Args:
        in_channels: The number of channels in the features.
        capsule_types: The number of capsules at each position, T.
        capsule_dim: The dimension of a capsule, D.
        kernel_size: An integer or a pair for an image, a tuple like `(3,)` for a signal, or one like
            `(3, 3, 3)` for a volume.
        stride: The convolution's stride.
        padding: The convolution's padding.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Examples:
        >>> v, act = PrimaryMatrixCapsules(in_channels=32, capsule_types=8)(torch.randn(2, 32, 5, 5))
        >>> v.shape, act.shape
        (torch.Size([2, 8, 5, 5, 16]), torch.Size([2, 8, 5, 5]))
    """

    def __init__(
        self,
        in_channels: int,
        capsule_types: int,
        capsule_dim: int = 16,
        kernel_size: PerAxis = 1,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("in_channels", in_channels)
        check_count("capsule_types", capsule_types)
        check_count("capsule_dim", capsule_dim)
        self.capsule_types, self.capsule_dim = int(capsule_types), int(capsule_dim)
        self.pose, self.activation = (
            _convolution(in_channels, channels, kernel_size, stride, padding, device=device, dtype=dtype)
            for channels in (capsule_types * capsule_dim, capsule_types)
        )
        if not self.pose.weight.is_meta:  # After a ReLU, this gives poses the deviation of its input.
            nn.init.kaiming_normal_(self.pose.weight)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Make capsules. `*size` stands for one, two or three spatial axes.

        Args:
            features: `[B, in_channels, *size]`.

        Returns:
            Poses `[B, T, *size', D]` and activations `[B, T, *size']`.
        """
        features = _checked_features(features, _count_axes_of(self.pose))
        poses = self.pose(features).unflatten(1, (self.capsule_types, self.capsule_dim))
        return poses.movedim(2, -1), self.activation(features).sigmoid()


def _convolution(
    in_channels: int, out_channels: int, kernel_size: Any, stride: Any, padding: Any, **placement: Any
) -> Convolution:
    axes = count_axes(kernel_size)
    kernel_size, stride = per_axis("kernel_size", kernel_size, 1, axes), per_axis("stride", stride, 1, axes)
    padding = padding if isinstance(padding, str) else per_axis("padding", padding, 0, axes)
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1]
    return kind(in_channels, out_channels, kernel_size, stride, padding, **placement)


def _count_axes_of(conv: nn.Module) -> int | None:
    """None for a module that a user has put in the convolution's place."""
    return len(conv.kernel_size) if isinstance(conv, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) else None


@fx_leaf
def _checked_features(features: Tensor, axes: int | None = None) -> Tensor:
    check_tensor("features", features)
    found, allowed = features.dim() - 2, [axes] if axes else list(AXIS_NAMES)
    if found not in allowed:
        shapes = " or ".join(f"[B, C, {AXIS_NAMES[count]}]" for count in allowed)
        raise ValueError(
            f"features must have shape {shapes}, got {list(features.shape)}{kernel_advice(found)}"
        )
    return features


@fx_leaf
def _grouped(features: Tensor, dim: int, order: str, flatten: bool = True) -> Tensor:
    batch, channels, *positions = features.shape
    numbers = channels * math.prod(positions)
    # A plain reshape lets a capsule straddle pixels, which H-CapsNet does on raw images.
    is_reshape = flatten and order in ("channels_last", "flat")
    if (numbers if is_reshape else channels) % dim:
        raise ValueError(f"features of shape {list(features.shape)} do not divide into capsules of {dim}")
    if order == "dim_major":
        features = features.unflatten(1, (dim, channels // dim)).movedim(1, -1)
    elif not is_reshape:
        features = features.unflatten(1, (channels // dim, dim)).movedim(2, -1)
    elif order == "channels_last":
        features = features.movedim(1, -1)
    return (features.reshape(batch, numbers // dim, dim) if flatten else features).contiguous()
