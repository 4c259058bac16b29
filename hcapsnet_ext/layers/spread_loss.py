"""The spread loss of Hinton, Sabour and Frosst, and two published schedules for its margin."""

import math

import torch
from torch import Tensor, nn

from hcapsnet_ext.runtime.checks import (
    check_choice,
    check_count,
    check_device,
    check_float,
    check_non_negative,
    check_tensor,
)
from hcapsnet_ext.runtime.precision import widen
from hcapsnet_ext.runtime.tracing import fx_leaf


class SpreadLoss(nn.Module):
    """The spread loss on the activations of class capsules (Hinton, Sabour and Frosst, 2018).

    For the true class t, a sample's loss is the sum of `max(0, margin - act[t] + act[k])²` over the other
    classes k.

    Args:
        reduction: `"mean"`, `"sum"` or `"none"`, over the samples.

    Examples:
        >>> SpreadLoss()(torch.tensor([[0.6, 0.5]]), torch.tensor([0]), margin=0.2)
        tensor(0.0100)
    """

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        self.reduction = reduction

    def forward(self, input: Tensor, target: Tensor, margin: float | Tensor) -> Tensor:
        """Compute the loss.

        Args:
            input: Activations, `[B, K]`.
            target: Class indices, `[B]`.
            margin: A number or a tensor with no axes. It usually rises during training.

        Returns:
            One number, or `[B]` if `reduction` is `"none"`. Half-precision input gives a float32 loss.
        """
        return _spread_loss(input, target, margin, self.reduction)

    @staticmethod
    def linear_margin(step: int, steps: int) -> float:
        """The paper's schedule, which rises linearly from 0.2 to 0.9 and stays there.

        Args:
            step: The training step, counted from 0.
            steps: The step at which the margin reaches 0.9.

        Returns:
            The margin.

        Examples:
            >>> SpreadLoss.linear_margin(500, 1000)
            0.55
        """
        check_count("step", step, 0)
        check_count("steps", steps)
        return 0.2 + 0.7 * min(step / steps, 1)

    @staticmethod
    def sigmoid_margin(step: int, scale: int = 50_000) -> float:
        """Gritzman's schedule, a sigmoid from just over 0.2 to just under 0.99.

        Args:
            step: The training step, counted from 0.
            scale: The margin is halfway after four times this many steps.

        Returns:
            The margin.

        Examples:
            >>> round(SpreadLoss.sigmoid_margin(200_000), 3)
            0.595
        """
        check_count("step", step, 0)
        check_count("scale", scale)
        return 0.2 + 0.79 / (1 + math.exp(-min(step / scale - 4, 10)))

    def extra_repr(self) -> str:
        return f"reduction={self.reduction!r}"


@fx_leaf
def _spread_loss(input: Tensor, target: Tensor, margin: float | Tensor, reduction: str) -> Tensor:
    _check_arguments(input, target, margin)
    activations, true_class = widen(input), target.long()[:, None]
    shortfalls = (activations - activations.gather(1, true_class) + margin).relu()
    losses = shortfalls.square().scatter(1, true_class, 0.0).sum(1)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    return losses.sum() / max(losses.shape[0], 1)


def _check_arguments(input: Tensor, target: Tensor, margin: float | Tensor) -> None:
    check_float("input", input)
    check_tensor("target", target)
    check_device("target", target, "input", input)
    if input.dim() != 2:
        raise ValueError(f"input must be activations of shape [B, K], got {list(input.shape)}")
    if target.shape != input.shape[:1]:
        raise ValueError(f"target must have shape [B] = [{input.shape[0]}], got {list(target.shape)}")
    if target.is_floating_point() or target.dtype == torch.bool:
        raise TypeError(f"target must hold integer class indices, got {target.dtype}")
    if not isinstance(margin, Tensor):
        check_non_negative("margin", margin)
    elif margin.dim():
        raise ValueError(f"margin must be one number, got shape {list(margin.shape)}")
