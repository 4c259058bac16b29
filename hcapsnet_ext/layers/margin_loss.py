"""The margin loss of Sabour, Frosst and Hinton."""

from typing import Any

import torch
from torch import Tensor, nn

from hcapsnet_ext.runtime.checks import (
    check_choice,
    check_count,
    check_device,
    check_non_negative,
    check_tensor,
)
from hcapsnet_ext.runtime.precision import widen
from hcapsnet_ext.runtime.tracing import fx_leaf

_OPTIONS = ("m_plus", "m_minus", "down_weight", "reduction", "ignore_index")
_LABEL_SLACK = 0.01


class MarginLoss(nn.Module):
    """The margin loss on the lengths of class capsules (Sabour, Frosst and Hinton, 2017).

    With lengths L and labels T, a sample's loss is the sum over the classes of `T · max(0, m_plus - L)²` and
    `down_weight · (1 - T) · max(0, L - m_minus)²`.

    Args:
        m_plus: The length that a present class should reach.
        m_minus: The length that an absent class should stay below.
        down_weight: The weight of the absent classes' terms.
        reduction: `"mean"`, `"sum"` or `"none"`, over the samples.
        weight: `[K]`, how much a sample of each class counts. Soft labels take the mean weight of their
            classes, and the mean loss divides by the sum of the samples' weights.
        ignore_index: A sample with this class index is left out.

    Examples:
        >>> MarginLoss()(torch.tensor([[0.7, 0.3]]), torch.tensor([0]))
        tensor(0.0600)
    """

    weight: Tensor | None
    ignore_index = -100  # for a loss that was pickled without one

    def __init__(
        self,
        m_plus: float = 0.9,
        m_minus: float = 0.1,
        down_weight: float = 0.5,
        reduction: str = "mean",
        *,
        weight: Tensor | None = None,
        ignore_index: int = -100,
    ) -> None:
        super().__init__()
        for name, value in (("m_plus", m_plus), ("m_minus", m_minus), ("down_weight", down_weight)):
            check_non_negative(name, value)
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        check_count("ignore_index", ignore_index, torch.iinfo(torch.int64).min)
        if weight is not None:
            check_tensor("weight", weight)
        self.m_plus, self.m_minus, self.down_weight, self.reduction = m_plus, m_minus, down_weight, reduction
        self.ignore_index = int(ignore_index)
        self.register_buffer("weight", weight)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "weight"):  # A default on the class would hide the buffer.
            self.register_buffer("weight", None)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            input: Lengths `[B, K]`, or the capsules `[B, K, E]` themselves.
            target: Class indices `[B]`, or one-hot, multi-hot or soft labels `[B, K]`. A label outside 0 to 1
                gives NaN.

        Returns:
            One number, or `[B]` if `reduction` is `"none"`. Half-precision input gives a float32 loss.
        """
        return _margin_loss(input, target, self.weight, **{name: getattr(self, name) for name in _OPTIONS})

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in _OPTIONS)


@fx_leaf
def _margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    *,
    m_plus: float,
    m_minus: float,
    down_weight: float,
    reduction: str,
    ignore_index: int,
) -> Tensor:
    _check_tensors(input, target, weight)
    lengths = widen(input) if input.dim() == 2 else torch.linalg.vector_norm(widen(input), dim=-1)
    if target.dim() == 1:
        is_kept = target.long() != ignore_index
        # Unlike a comparison with arange, scatter rejects an index that is out of range.
        present = torch.zeros_like(lengths).scatter(-1, (target.long() * is_kept)[..., None], 1.0)
        lengths, counts = torch.where(is_kept[..., None], lengths, 0), is_kept.to(lengths.dtype)
    else:
        present = target.to(lengths.dtype)
        # NaN, since an error would have to wait for a GPU. The slack is for the rounding of mixed labels.
        is_label = (present >= -_LABEL_SLACK) & (present <= 1 + _LABEL_SLACK)
        counts = torch.where(is_label.all(-1), torch.ones_like(lengths[:, 0]), torch.nan)
    if weight is not None:
        # The mean weight of a sample's classes, or of all classes if it has none.
        shares = present + (present.sum(-1, keepdim=True) == 0)
        counts = counts * (shares * weight.to(lengths.dtype)).sum(-1) / shares.sum(-1)
    too_short = (m_plus - lengths).relu().square()
    too_long = (lengths - m_minus).relu().square()
    losses = counts * (present * too_short + down_weight * (1 - present) * too_long).sum(-1)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    total = counts.sum()
    return losses.sum() / (total + (total == 0))


def _check_tensors(input: Tensor, target: Tensor, weight: Tensor | None) -> None:
    check_tensor("input", input)
    check_tensor("target", target)
    if not input.is_floating_point():
        raise TypeError(f"input must hold floating-point lengths or capsules, got {input.dtype}")
    check_device("target", target, "input", input)
    if input.dim() not in (2, 3):
        raise ValueError(f"input must have shape [B, K] or [B, K, E], got {list(input.shape)}")
    if target.dim() not in (1, 2) or target.shape != input.shape[: target.dim()]:
        raise ValueError(
            f"target must have shape [B] or [B, K] = {list(input.shape[:2])}, got {list(target.shape)}"
        )
    if target.dim() == 1 and (target.is_floating_point() or target.dtype == torch.bool):
        raise TypeError(f"target of shape [B] must hold integer class indices, got {target.dtype}")
    if weight is not None:
        check_device("weight", weight, "input", input)
        if weight.shape != input.shape[1:2]:
            raise ValueError(f"weight must have shape [K] = [{input.shape[1]}], got {list(weight.shape)}")
