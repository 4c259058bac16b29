"""Matrix capsules with EM routing: fully connected, convolutional and class layers."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hcapsnet_ext.em import class_em_routing, conv_em_routing, em_routing
from hcapsnet_ext.layers.maps import Pair, check_activations, check_map, margins_of, pair
from hcapsnet_ext.layers.rules import FunctionLayer
from hcapsnet_ext.ops.em.call import Options
from hcapsnet_ext.ops.em.checks import checked_options
from hcapsnet_ext.runtime.checks import check_count, check_flag, check_float
from hcapsnet_ext.runtime.tracing import fx_leaf


class EMLayer(FunctionLayer):
    """The options and parameters of EM routing. A subclass says which capsules meet in one routing."""

    parameter_axes: ClassVar[dict[str, str]] = {"weight": "IJED", "beta_u": "J", "beta_a": "J"}
    has_activations = True
    matrix_pose = True
    _own_options: ClassVar[tuple[str, ...]] = Options._fields
    beta_u: nn.Parameter
    beta_a: nn.Parameter

    def __init__(
        self,
        in_capsules: int | None,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        iterations: int = 3,
        *,
        matrix_pose: bool = True,
        variant: str = "gritzman",
        inverse_temperature: float = 0.01,
        variance_floor: float | None = None,
        share_weights: str | None = None,
        return_coupling: bool = False,
        init_std: float | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _refuse_coupling(return_coupling)
        checked = checked_options(iterations, matrix_pose, variant, inverse_temperature, variance_floor)
        self.iterations, self.matrix_pose, self.variant, self.inverse_temperature, floor = checked
        self.variance_floor = None if variance_floor is None else floor
        super().__init__(
            in_capsules,
            in_dim,
            out_capsules,
            out_dim,
            share_weights=share_weights,
            return_coupling=return_coupling,
            init_std=init_std,
            backend=backend,
            device=device,
            dtype=dtype,
        )

    def reset_parameters(self) -> None:
        """Start where poses of deviation 1 give such poses, and activations near ½."""
        super().reset_parameters()
        std = self.default_std() if self.init_std is None else self.init_std
        if std:  # The cost of a vote is beta_u + log σ.
            nn.init.constant_(self.beta_u, -math.log(std * math.sqrt(self.weight.shape[3])))

    def default_std(self) -> float:
        # The mean of n independent votes is √n times shorter than one. After an E-step, n lies between all
        # the votes and an output's equal share, so it is taken as their geometric mean.
        independent_votes, outputs, _, terms = self.weight.shape
        averaged = independent_votes / (math.sqrt(outputs) if self.iterations > 1 else 1)
        return math.sqrt(max(averaged, 1) / terms)

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self.parameter_axes, *self._own_options, "backend")}


class EMCapsules(EMLayer):
    """A fully connected layer of `em_routing`, from `[..., I, D]` to `[..., J, E]`, with activations.

    Its parameters are `weight`, `beta_u` and `beta_a`. A dimension counts all of a pose, so it is 16 for a
    4×4 matrix.

    Args:
        in_capsules: The number of inputs, I. With shared weights it may be None, to take any number.
        in_dim: An input's dimension, D.
        out_capsules: The number of outputs, J.
        out_dim: An output's dimension, E.
        iterations: How many times the outputs are computed.
        matrix_pose: Read each input as a row-major P×P matrix, which a P×P weight multiplies from the right.
            Then D = E = P².
        variant: `"gritzman"`, `"hahn"` or `"yang"`, the published implementation to follow.
        inverse_temperature: Scales the logits of the output activations.
        variance_floor: Added to each variance, and at least 1e-12. The default is the variant's own.
        share_weights: `"inputs"` lets all inputs share one vote matrix for each output.
        return_coupling: Must be False, since EM routing does not return its couplings.
        init_std: The standard deviation of the initial weights. By default it follows from the sizes.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Examples:
        >>> v, act = EMCapsules(32, 16, 10, 16)(torch.randn(2, 32, 16), torch.rand(2, 32))
        >>> v.shape, act.shape
        (torch.Size([2, 10, 16]), torch.Size([2, 10]))
    """

    def forward(
        self, u: Tensor, a: Tensor, input_mask: Tensor | None = None, *, return_coupling: bool | None = None
    ) -> tuple[Tensor, Tensor]:
        """Route a batch of poses with their activations.

        Args:
            u: Input poses, `[..., I, D]`.
            a: The inputs' activations, `[..., I]`.
            input_mask: Boolean `[..., I]`. An input marked False has no effect, even if it is NaN.
            return_coupling: Must not be True.

        Returns:
            The output poses `[..., J, E]` and their activations `[..., J]`.
        """
        return self._route(_em_rule, u, input_mask, return_coupling, a=a)


class ConvEMCapsules(EMLayer):
    """A convolutional layer of `conv_em_routing`, from one map of poses and activations to another.

    Its parameters are `weight`, `beta_u` and `beta_a`. A dimension counts all of a pose, so it is 16 for a
    4×4 matrix. For a signal or a volume, use `ConvCapsules` with `routing=EMCapsules`.

    Args:
        in_channels: The number of capsule types in the input.
        in_dim: An input's dimension, D.
        out_channels: The number of capsule types in the output.
        out_dim: An output's dimension, E.
        kernel_size: The window's rows and columns, or one integer for both.
        stride: The step between windows.
        padding: A size for each side, `"same"` or `"valid"`. Padding takes no part in the routing.
        iterations: How many times the outputs are computed.
        matrix_pose: Read each input as a row-major P×P matrix, which a P×P weight multiplies from the right.
            Then D = E = P².
        variant: `"gritzman"`, `"hahn"` or `"yang"`, the published implementation to follow.
        inverse_temperature: Scales the logits of the output activations.
        variance_floor: Added to each variance, and at least 1e-12. The default is the variant's own.
        share_weights: `"inputs"` lets all inputs share one vote matrix for each output.
        init_std: The standard deviation of the initial weights. By default it follows from the sizes.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Examples:
        >>> poses, activations = torch.randn(2, 4, 5, 5, 16), torch.rand(2, 4, 5, 5)
        >>> v, act = ConvEMCapsules(4, 16, 8, 16, kernel_size=3)(poses, activations)
        >>> v.shape, act.shape
        (torch.Size([2, 8, 3, 3, 16]), torch.Size([2, 8, 3, 3]))
    """

    def __init__(
        self,
        in_channels: int,
        in_dim: int,
        out_channels: int,
        out_dim: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        *,
        iterations: int = 3,
        matrix_pose: bool = True,
        variant: str = "gritzman",
        inverse_temperature: float = 0.01,
        variance_floor: float | None = None,
        share_weights: str | None = None,
        init_std: float | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_count("in_channels", in_channels)
        check_count("out_channels", out_channels)
        self.in_channels, self.out_channels = int(in_channels), int(out_channels)
        self.kernel_size, self.stride = pair("kernel_size", kernel_size, 1), pair("stride", stride, 1)
        self.padding = padding if isinstance(padding, str) else pair("padding", padding, 0)
        self._margins = margins_of(self.padding, self.kernel_size, self.stride)
        super().__init__(
            math.prod(self.kernel_size) * in_channels,
            in_dim,
            out_channels,
            out_dim,
            iterations,
            matrix_pose=matrix_pose,
            variant=variant,
            inverse_temperature=inverse_temperature,
            variance_floor=variance_floor,
            share_weights=share_weights,
            init_std=init_std,
            backend=backend,
            device=device,
            dtype=dtype,
        )

    @classmethod
    def _with_sizes(cls, sizes: list[Any], **options: Any) -> "ConvEMCapsules":
        if "kernel_size" not in options:
            raise TypeError("kernel_size is needed, since the weight does not show it")
        window, positions = sizes[0] or 1, math.prod(pair("kernel_size", options["kernel_size"], 1))
        if window % positions:
            raise ValueError(
                f"the weight's {window} inputs do not fill a window of kernel_size {options['kernel_size']}"
            )
        return cls(window // positions, *sizes[1:], **options)

    def forward(self, capsules: Tensor, activations: Tensor) -> tuple[Tensor, Tensor]:
        """Route each window of a map.

        Args:
            capsules: Input poses, `[B, in_channels, H, W, D]`.
            activations: Their activations, `[B, in_channels, H, W]`.

        Returns:
            The output poses `[B, out_channels, H', W', E]` and their activations `[B, out_channels, H', W']`.
            Both are channels-last in memory, so the next EM layer reads them in place.
        """
        maps = _channels_last(
            capsules, activations, self.in_channels, self.in_dim, self.kernel_size, self._margins
        )
        results = conv_em_routing(
            maps[0], maps[1], kernel_size=self.kernel_size, stride=self.stride, **self._arguments()
        )
        return results[0].movedim(3, 1), results[1].movedim(3, 1)

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {super().extra_repr().partition(', ')[2]}, "
            f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding!r}"
        )


class ClassEMCapsules(EMLayer):
    """A layer of `class_em_routing`, from a map of any size to one capsule for each class.

    Its parameters are `weight`, `beta_u` and `beta_a`. A dimension counts all of a pose, so it is 16 for a
    4×4 matrix.

    Args:
        in_channels: The number of capsule types in the input. With shared weights it may be None.
        in_dim: An input's dimension, D.
        out_capsules: The number of outputs, J.
        out_dim: An output's dimension, E.
        iterations: How many times the outputs are computed.
        add_coordinates: Add each vote's row and column, scaled to lie between 0 and 1, to two of its
            components.
        matrix_pose: Read each input as a row-major P×P matrix, which a P×P weight multiplies from the right.
            Then D = E = P².
        variant: `"gritzman"`, `"hahn"` or `"yang"`, the published implementation to follow.
        inverse_temperature: Scales the logits of the output activations.
        variance_floor: Added to each variance, and at least 1e-12. The default is the variant's own.
        share_weights: `"inputs"` lets all inputs share one vote matrix for each output.
        init_std: The standard deviation of the initial weights. By default it follows from the sizes.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Examples:
        >>> poses, activations = torch.randn(2, 4, 5, 5, 16), torch.rand(2, 4, 5, 5)
        >>> v, act = ClassEMCapsules(4, 16, 10, 16)(poses, activations)
        >>> v.shape, act.shape
        (torch.Size([2, 10, 16]), torch.Size([2, 10]))
    """

    _own_options = (*Options._fields, "add_coordinates")

    def __init__(
        self,
        in_channels: int | None,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        iterations: int = 3,
        *,
        add_coordinates: bool = True,
        matrix_pose: bool = True,
        variant: str = "gritzman",
        inverse_temperature: float = 0.01,
        variance_floor: float | None = None,
        share_weights: str | None = None,
        init_std: float | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if in_channels is not None or not share_weights:
            check_count("in_channels", in_channels)  # type: ignore[arg-type]
        check_flag("add_coordinates", add_coordinates)
        self.add_coordinates = bool(add_coordinates)
        super().__init__(
            in_channels,
            in_dim,
            out_capsules,
            out_dim,
            iterations,
            matrix_pose=matrix_pose,
            variant=variant,
            inverse_temperature=inverse_temperature,
            variance_floor=variance_floor,
            share_weights=share_weights,
            init_std=init_std,
            backend=backend,
            device=device,
            dtype=dtype,
        )

    def forward(self, capsules: Tensor, activations: Tensor) -> tuple[Tensor, Tensor]:
        """Route a whole map.

        Args:
            capsules: Input poses, `[B, in_channels, H, W, D]`.
            activations: Their activations, `[B, in_channels, H, W]`.

        Returns:
            The output poses `[B, J, E]` and their activations `[B, J]`.
        """
        maps = _channels_last(capsules, activations, self.in_capsules, self.in_dim, (1, 1), (0, 0, 0, 0))
        results = class_em_routing(maps[0], maps[1], **self._arguments())
        return results[0], results[1]


def _refuse_coupling(return_coupling: Any) -> None:
    if return_coupling:
        raise ValueError("return_coupling is not available in EM routing")


@fx_leaf
def _em_rule(u: Tensor, *, return_coupling: bool, **arguments: Any) -> tuple[Tensor, Tensor]:
    _refuse_coupling(return_coupling)
    return em_routing(u, **arguments)


@fx_leaf
def _channels_last(
    capsules: Tensor,
    activations: Tensor,
    channels: int | None,
    dim: int,
    kernel_size: tuple[int, int],
    margins: tuple[int, ...],
) -> tuple[Tensor, Tensor]:
    """A checked and padded map, in the functions' order of axes."""
    check_float("capsules", capsules)
    check_map(capsules, channels, dim, kernel_size, margins)
    check_activations(activations, capsules)
    u, a = capsules.movedim(1, 3), activations.movedim(1, 3)
    if any(margins):
        return F.pad(u, (0, 0, 0, 0, *margins)), F.pad(a, (0, 0, *margins))
    return u, a
