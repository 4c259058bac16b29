"""A fully connected layer for each of the rules in `hcapsnet_ext.rules`."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hcapsnet_ext.layers import initialisation
from hcapsnet_ext.layers.routed import checked_capsules, wants_coupling
from hcapsnet_ext.layers.sized import SizedLayer, masked_activations, masked_capsules, with_masked_coupling
from hcapsnet_ext.rules import attention_routing, inverted_routing, kmeans_routing, self_routing
from hcapsnet_ext.rules.inverted import check_out_dim
from hcapsnet_ext.rules.kmeans import check_options
from hcapsnet_ext.runtime import checks


class FunctionLayer(SizedLayer):
    """A layer that calls one of the library's routing functions, all of which ignore inputs that are zero."""

    _own_options: ClassVar[tuple[str, ...]] = ()  # the attributes that go to the function

    @property
    def ignores_zero_inputs(self) -> bool:
        return True

    def _route(self, rule: Any, u: Tensor, input_mask: Any, return_coupling: Any, **arguments: Any) -> Any:
        u = masked_capsules(checked_capsules(u, self.in_capsules, self.in_dim), input_mask)
        if self.has_activations:
            arguments["a"] = masked_activations(arguments["a"], u, input_mask)
        for name in (*self.parameter_axes, *self._own_options):
            arguments[name] = getattr(self, name)
        wanted = wants_coupling(return_coupling, self.return_coupling)
        results = rule(u, **arguments, return_coupling=wanted, backend=self.backend)
        return with_masked_coupling(results, input_mask, wanted)

    def _shown_options(self) -> list[str]:
        return [*self._own_options, *super()._shown_options()]


class AttentionCapsules(FunctionLayer):
    """A fully connected layer of `attention_routing`, from `[..., I, D]` to `[..., J, E]`.

    Its parameters are `weight` and `bias`, which starts at zero.

    Args:
        in_capsules: The number of inputs, I.
        in_dim: An input's dimension, D.
        out_capsules: The number of outputs, J.
        out_dim: An output's dimension, E.
        share_weights: `"inputs"` lets all inputs share one vote matrix for each output.
        return_coupling: Also return the last couplings.
        init_std: The standard deviation of the initial weights. By default it follows from the sizes.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Examples:
        >>> layer = AttentionCapsules(32, 8, 10, 16)
        >>> layer(torch.randn(2, 32, 8)).shape
        torch.Size([2, 10, 16])
    """

    parameter_axes: ClassVar[dict[str, str]] = {"weight": "IJED", "bias": "IJ"}

    def default_std(self) -> float:
        return initialisation.attention_std(self._fan())

    def forward(
        self, u: Tensor, input_mask: Tensor | None = None, *, return_coupling: bool | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Route a batch of capsules.

        Args:
            u: Input capsules, `[..., I, D]`.
            input_mask: Boolean `[..., I]`. An input marked False has no effect, even if it is NaN.
            return_coupling: Overrides the layer's own setting for this call.

        Returns:
            The outputs `v [..., J, E]`. With `return_coupling`, the pair of `v` and the couplings
            `[..., I, J]`.
        """
        return self._route(attention_routing, u, input_mask, return_coupling)


class SelfRoutingCapsules(FunctionLayer):
    """A fully connected layer of `self_routing`, from `[..., I, D]` to `[..., J, E]`, with activations.

    Its parameters are `weight`, `route_weight` and `bias`. The last two start at zero.

    Args:
        in_capsules: The number of inputs, I.
        in_dim: An input's dimension, D.
        out_capsules: The number of outputs, J.
        out_dim: An output's dimension, E. None gives a class layer, which has no `weight` and computes only
            activations.
        share_weights: `"inputs"` lets all inputs share one vote matrix for each output.
        return_coupling: Also return the last couplings.
        init_std: The standard deviation of the initial weights. By default it follows from the sizes.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Examples:
        >>> v, act = SelfRoutingCapsules(32, 8, 10, 16)(torch.randn(2, 32, 8), torch.rand(2, 32))
        >>> v.shape, act.shape
        (torch.Size([2, 10, 16]), torch.Size([2, 10]))
    """

    parameter_axes: ClassVar[dict[str, str]] = {"weight": "IJED", "route_weight": "IJD", "bias": "IJ"}
    has_activations = True
    _needs_weight = False

    def default_std(self) -> float:
        # The mean of n independent votes is √n times shorter than one. Shared weights give no such votes.
        # The gain of 2 makes up for the routing weights, which start at zero and need long inputs to learn.
        independent_votes, _, out_dim, _ = self.weight.shape
        return 2 * math.sqrt(independent_votes / out_dim)

    def forward(
        self, u: Tensor, a: Tensor, input_mask: Tensor | None = None, *, return_coupling: bool | None = None
    ) -> tuple[Tensor | None, Tensor] | tuple[Tensor | None, Tensor, Tensor]:
        """Route a batch of capsules with their activations.

        Args:
            u: Input capsules, `[..., I, D]`.
            a: The inputs' activations, `[..., I]`.
            input_mask: Boolean `[..., I]`. An input marked False has no effect, even if it is NaN.
            return_coupling: Overrides the layer's own setting for this call.

        Returns:
            The outputs `v [..., J, E]`, or None without a weight, and their activations `[..., J]`. With
            `return_coupling`, the couplings `[..., I, J]` come third.
        """
        return self._route(self_routing, u, input_mask, return_coupling, a=a)


class KMeansCapsules(FunctionLayer):
    """A fully connected layer of `kmeans_routing`, from `[..., I, D]` to `[..., J, E]`.

    Args:
        in_capsules: The number of inputs, I. With shared weights it may be None, to take any number.
        in_dim: An input's dimension, D.
        out_capsules: The number of outputs, J.
        out_dim: An output's dimension, E.
        iterations: How many times the couplings are computed.
        similarity: `"dot"`, `"cosine"`, `"pearson"` or `"tanimoto"`.
        squash: Squash the result.
        share_weights: `"inputs"` lets all inputs share one vote matrix for each output.
        return_coupling: Also return the last couplings.
        init_std: The standard deviation of the initial weights. By default it follows from the sizes.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Examples:
        >>> layer = KMeansCapsules(32, 8, 10, 16, similarity="cosine")
        >>> layer(torch.randn(2, 32, 8)).shape
        torch.Size([2, 10, 16])
    """

    _own_options = ("iterations", "similarity", "squash")

    def __init__(
        self,
        in_capsules: int | None,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        iterations: int = 3,
        *,
        similarity: str = "dot",
        squash: bool = True,
        share_weights: str | None = None,
        return_coupling: bool = False,
        init_std: float | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_options(iterations, similarity, squash)
        self.iterations, self.similarity, self.squash = int(iterations), similarity, bool(squash)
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

    def default_std(self) -> float:
        return initialisation.kmeans_std(self._fan(), self.similarity)

    def forward(
        self, u: Tensor, input_mask: Tensor | None = None, *, return_coupling: bool | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Route a batch of capsules.

        Args:
            u: Input capsules, `[..., I, D]`.
            input_mask: Boolean `[..., I]`. An input marked False has no effect, even if it is NaN.
            return_coupling: Overrides the layer's own setting for this call.

        Returns:
            The outputs `v [..., J, E]`. With `return_coupling`, the pair of `v` and the couplings
            `[..., I, J]`.
        """
        return self._route(kmeans_routing, u, input_mask, return_coupling)


class InvertedCapsules(FunctionLayer):
    """A fully connected layer of `inverted_routing`, from `[..., I, D]` to `[..., J, E]`.

    Its parameters are `weight`, `gain` and `shift`. The outputs are layer-normalised, so their lengths are no
    scores: read them with a linear layer.

    Args:
        in_capsules: The number of inputs, I. With shared weights it may be None, to take any number.
        in_dim: An input's dimension, D.
        out_capsules: The number of outputs, J.
        out_dim: An output's dimension, E.
        iterations: How many times the outputs are computed.
        matrix_pose: Read each input as a row-major P×P matrix, which a P×P weight multiplies from the right.
            Then D = E = P².
        share_weights: `"inputs"` lets all inputs share one vote matrix for each output.
        return_coupling: Also return the last couplings.
        init_std: The standard deviation of the initial weights. By default it follows from the sizes.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Examples:
        >>> layer = InvertedCapsules(32, 8, 10, 16)
        >>> layer(torch.randn(2, 32, 8)).shape
        torch.Size([2, 10, 16])
    """

    parameter_axes: ClassVar[dict[str, str]] = {"weight": "IJED", "gain": "E", "shift": "E"}
    _own_options = ("iterations", "matrix_pose")
    gain: nn.Parameter

    def __init__(
        self,
        in_capsules: int | None,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        iterations: int = 2,
        *,
        matrix_pose: bool = False,
        share_weights: str | None = None,
        return_coupling: bool = False,
        init_std: float | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        checks.check_iterations(iterations)
        checks.check_flag("matrix_pose", matrix_pose)
        checks.check_count("out_dim", out_dim)
        check_out_dim("out_dim", out_dim)
        self.iterations, self.matrix_pose = int(iterations), bool(matrix_pose)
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
        super().reset_parameters()
        nn.init.ones_(self.gain)

    def default_std(self) -> float:
        # The authors' scale. For normalised inputs the logits' deviation is √(J / I), here at most 1.
        return math.sqrt(min(self.out_capsules / self._fan().inputs, 1) / self.weight.shape[3])

    def forward(
        self,
        u: Tensor,
        input_mask: Tensor | None = None,
        *,
        start: Tensor | None = None,
        return_coupling: bool | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Route a batch of capsules.

        Args:
            u: Input capsules, `[..., I, D]`.
            input_mask: Boolean `[..., I]`. An input marked False has no effect, even if it is NaN.
            start: An earlier result `[..., J, E]` to continue from, as in concurrent routing. Without it the
                first iteration couples evenly.
            return_coupling: Overrides the layer's own setting for this call.

        Returns:
            The outputs `v [..., J, E]`. With `return_coupling`, the pair of `v` and the couplings
            `[..., I, J]`.
        """
        return self._route(inverted_routing, u, input_mask, return_coupling, start=start)
