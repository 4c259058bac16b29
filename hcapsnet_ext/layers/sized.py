"""The sizes, parameters and masking that every rule's layer shares."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from hcapsnet_ext.layers.routed import RoutedLayer
from hcapsnet_ext.rules.checks import check_shape
from hcapsnet_ext.runtime import checks
from hcapsnet_ext.runtime.tracing import fx_leaf


class SizedLayer(RoutedLayer):
    """A layer that creates the parameters in `parameter_axes` from its four sizes."""

    out_capsules: int

    def __init__(
        self,
        in_capsules: int | None,
        in_dim: int,
        out_capsules: int,
        out_dim: int | None,
        *,
        share_weights: str | None = None,
        return_coupling: bool = False,
        init_std: float | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_choice("share_weights", share_weights, (None, "inputs"))
        checks.check_flag("return_coupling", return_coupling)
        checks.check_choice("backend", backend, checks.BACKENDS)
        if init_std is not None:
            checks.check_non_negative("init_std", init_std)
        self.share_weights, self.return_coupling = share_weights, bool(return_coupling)
        self.init_std, self.backend = init_std, backend

        is_per_input = any("I" in axes for name, axes in self.parameter_axes.items() if name != "weight")
        if in_capsules is None and (is_per_input or not share_weights):
            raise ValueError("in_capsules is needed, unless inputs share every parameter")
        self.in_capsules = None if in_capsules is None else _count("in_capsules", in_capsules)
        self.in_dim, self.out_capsules = _count("in_dim", in_dim), _count("out_capsules", out_capsules)
        self.out_dim = None if out_dim is None and not self._needs_weight else _count("out_dim", out_dim)
        for name, shape in self._shapes().items():
            empty = None if None in shape else nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
            self.register_parameter(name, empty)
        self.reset_parameters()

    def _shapes(self) -> dict[str, list[Any]]:
        sizes = {"I": self.in_capsules, "J": self.out_capsules, "E": self.out_dim, "D": self.in_dim}
        shapes = {name: [sizes[letter] for letter in axes] for name, axes in self.parameter_axes.items()}
        if self.share_weights:
            shapes["weight"][0] = 1
        if self.matrix_pose:
            side = math.isqrt(self.in_dim)
            if side * side != self.in_dim or self.out_dim != self.in_dim:
                raise ValueError(
                    f"matrix_pose needs in_dim = out_dim = P², got {self.in_dim} and {self.out_dim}"
                )
            shapes["weight"][2:] = side, side
        return shapes

    def reset_parameters(self) -> None:
        """Draw `weight` from a normal distribution, and set the other parameters to zero."""
        for name in self._parameter_shapes():
            if name != "weight":
                nn.init.zeros_(getattr(self, name))
            elif not self.weight.is_meta:  # The first random draw on that device imports modules for seconds.
                nn.init.normal_(
                    self.weight, std=self.default_std() if self.init_std is None else self.init_std
                )

    def default_std(self) -> float:
        """Return the standard deviation of the initial weights, for a layer built without `init_std`."""
        raise NotImplementedError(f"{type(self).__name__} must define default_std")

    def _shown_options(self) -> list[str]:
        return [name for name in ("share_weights", "return_coupling") if getattr(self, name)]

    def extra_repr(self) -> str:
        sizes = f"{self.in_capsules}, {self.in_dim}, {self.out_capsules}, {self.out_dim}"
        return ", ".join([sizes, *(f"{name}={getattr(self, name)!r}" for name in self._shown_options())])


def _count(name: str, value: Any) -> int:
    checks.check_count(name, value)
    return int(value)  # numpy's integers would break a compiled graph


@fx_leaf
def masked_capsules(u: Tensor, input_mask: Tensor | None) -> Tensor:
    if input_mask is None:
        return u
    checks.check_mask("input_mask", input_mask, tuple(u.shape[:-1]), "u", u)
    return torch.where(input_mask[..., None], u, 0)


@fx_leaf
def masked_activations(a: Tensor, u: Tensor, input_mask: Tensor | None) -> Tensor:
    check_shape("a", a, "..., I", tuple(u.shape[:-1]), u)
    return a if input_mask is None else torch.where(input_mask, a, 0)


@fx_leaf
def with_masked_coupling(results: Any, input_mask: Tensor | None, has_coupling: bool) -> Any:
    if input_mask is None or not has_coupling:
        return results
    return *results[:-1], torch.where(input_mask[..., None], results[-1], 0)
