"""The base class that turns a user's own routing rule into a layer."""

import abc
import math
from typing import Any

from torch import Tensor

from hcapsnet_ext.layers import initialisation
from hcapsnet_ext.layers.routed import checked_capsules, wants_coupling
from hcapsnet_ext.layers.sized import SizedLayer, masked_activations, masked_capsules, with_masked_coupling
from hcapsnet_ext.runtime.tracing import fx_leaf


class RuleLayer(SizedLayer, abc.ABC):
    """The base class of a layer with your own routing rule, from `[..., I, D]` to `[..., J, E]`.

    A subclass defines `route`. It gets a `weight [I or 1, J, E, D]`, input masks and `from_weight`, and
    `ConvCapsules` accepts it as `routing`.

    Args:
        in_capsules: The number of inputs, I. With shared weights it may be None, to take any number.
        in_dim: An input's dimension, D.
        out_capsules: The number of outputs, J.
        out_dim: An output's dimension, E.
        share_weights: `"inputs"` lets all inputs share one vote matrix for each output.
        return_coupling: Also return the last couplings.
        init_std: The standard deviation of the initial weights. The default comes from `default_std`.
        backend: Kept as `self.backend`, for `route` to give to the building blocks.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Attributes:
        parameter_axes: The parameters to create, with their axes as letters. Set it on the subclass to add
            some, as in `{"weight": "IJED", "prior": "IJ"}`. All but `weight` start at zero.
        has_activations: Set it to True on the subclass if the rule takes and returns activations.

    Examples:
        >>> class MeanCapsules(RuleLayer):
        ...     def route(self, u, input_mask):
        ...         c = softmax_coupling(u.new_zeros(*u.shape[:-1], self.out_capsules), input_mask=input_mask)
        ...         return squash(vote_transform(u, self.weight, c)), c
        >>> layer = MeanCapsules(32, 8, 10, 16)
        >>> layer(torch.randn(2, 32, 8)).shape
        torch.Size([2, 10, 16])
    """

    @abc.abstractmethod
    def route(self, u: Tensor, input_mask: Tensor | None) -> tuple[Tensor | None, ...]:
        """Compute the outputs. Every subclass defines this.

        With `has_activations`, it also takes the activations `[..., I]` as the keyword `a`.

        Args:
            u: Input capsules, `[..., I, D]`. Masked ones are already zero.
            input_mask: None, or boolean `[..., I]` that is False for padding.

        Returns:
            The outputs `[..., J, E]`, then their activations `[..., J]` if the rule has them, then the
            couplings `[..., I, J]` or None.
        """

    def default_std(self) -> float:
        """Return the standard deviation of the initial weights: dynamic routing's, unless overridden."""
        # Each number of a matrix pose's vote sums one row of the pose, not all of it.
        return initialisation.dynamic_std(self._fan()) * math.sqrt(self.in_dim / self.weight.shape[3])

    def forward(
        self,
        u: Tensor,
        input_mask: Tensor | None = None,
        *,
        a: Tensor | None = None,
        return_coupling: bool | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        """Check and mask the inputs, and call `route`.

        Args:
            u: Input capsules, `[..., I, D]`.
            input_mask: Boolean `[..., I]`, which is False for padding.
            a: The inputs' activations `[..., I]`, if the rule has them.
            return_coupling: Overrides the layer's own setting for this call.

        Returns:
            The outputs `[..., J, E]`. If there are activations, or `return_coupling` is set, a tuple in the
            order of `route`.
        """
        u = masked_capsules(checked_capsules(u, self.in_capsules, self.in_dim), input_mask)
        a = _checked_activations(a, u, input_mask, self.has_activations)
        extras = {"a": a} if self.has_activations else {}
        results = self.route(u, _for_each_sample(input_mask, u), **extras)
        wanted = wants_coupling(return_coupling, self.return_coupling)
        results = _asked_for(results, type(self).__name__, self.has_activations, wanted)
        return with_masked_coupling(results, input_mask, wanted)


@fx_leaf
def _checked_activations(a: Any, u: Tensor, input_mask: Tensor | None, are_needed: bool) -> Tensor | None:
    if are_needed:
        return masked_activations(a, u, input_mask)
    if a is not None:
        raise ValueError("a was given, but this layer's class does not set has_activations")
    return None


@fx_leaf
def _for_each_sample(input_mask: Tensor | None, u: Tensor) -> Tensor | None:
    return None if input_mask is None else input_mask.expand(u.shape[:-1])


@fx_leaf
def _asked_for(results: Any, layer: str, has_activations: bool, with_coupling: bool) -> Any:
    names = ["v", "act", "c"] if has_activations else ["v", "c"]
    if not isinstance(results, tuple) or len(results) != len(names):
        raise TypeError(f"{layer}.route must return ({', '.join(names)}), where c may be None")
    if not with_coupling:
        return results[:-1] if has_activations else results[0]
    if results[-1] is None:
        raise ValueError(f"return_coupling is not available, since {layer}.route returns no couplings")
    return results
