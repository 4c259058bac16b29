"""Runs a function forwards and backwards, and measures how far two such runs are apart."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hcapsnet_ext.accelerate.isolation import seed, tensors_in

# Relative to a tensor's largest number, in float64. It leaves room for an epsilon of 1e-8 in a squash.
TOLERANCE = 1e-5


class Difference(NamedTuple):
    size: float
    what: str

    def __str__(self) -> str:
        return self.what if self.size == math.inf else f"{self.what} differs by {self.size:.1e}"


class Outcome(NamedTuple):
    outputs: list[Tensor]
    gradients: dict[str, Tensor]
    used: set[str]  # the others' gradients are zeros in place of None

    def is_finite(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in (*self.outputs, *self.gradients.values()))


def outcome_of(run: Callable[[], Any], leaves: Mapping[str, Tensor]) -> Outcome:
    """The outputs, and the gradients of a random sum of them. Each call draws the same random numbers."""
    seed(0)
    with torch.set_grad_enabled(bool(leaves)):
        outputs = tensors_in(run())
    tracked = [output for output in outputs if output.requires_grad]
    found: Any = [None] * len(leaves)
    if tracked and leaves:
        generator = torch.Generator().manual_seed(1)
        weights = [torch.randn(output.shape, generator=generator).to(output) for output in tracked]
        found = torch.autograd.grad(tracked, list(leaves.values()), weights, allow_unused=True)
    gradients = {
        name: torch.zeros_like(leaf) if gradient is None else gradient
        for (name, leaf), gradient in zip(leaves.items(), found, strict=True)
    }
    used = {name for name, gradient in zip(leaves, found, strict=True) if gradient is not None}
    return Outcome([output.detach() for output in outputs], gradients, used)


def _largest(tensor: Tensor) -> float:
    return float(tensor.double().abs().max()) if tensor.numel() else 0.0


def relative_difference(old: Tensor, new: Tensor, floor: float = 0.0) -> float:
    gap = _largest(old.double() - new.double())
    return math.inf if math.isnan(gap) else gap / max(_largest(old), floor, 1e-300)


def largest_difference(old: Outcome, new: Outcome) -> Difference:
    shapes = [[list(output.shape) for output in outcome.outputs] for outcome in (old, new)]
    if shapes[0] != shapes[1]:
        return Difference(math.inf, f"the outputs have the shapes {shapes[1]} in place of {shapes[0]}")
    # A gradient that is zero in theory is rounding noise in practice.
    floor = 1e-7 * max(map(_largest, old.gradients.values()), default=0.0)
    sizes = {
        f"output {index}" if len(old.outputs) > 1 else "the output": relative_difference(*pair)
        for index, pair in enumerate(zip(old.outputs, new.outputs, strict=True))
    }
    if max(sizes.values(), default=0.0) <= TOLERANCE:  # Wrong outputs make every gradient wrong.
        for name, gradient in old.gradients.items():
            sizes[f"the gradient of {name}"] = relative_difference(gradient, new.gradients[name], floor)
    what = max(sizes, key=sizes.__getitem__)
    if sizes[what] == math.inf:
        return Difference(math.inf, f"{what} is not finite")
    return Difference(sizes[what], what)
