"""The squashes of published layers that the fused kernels lack."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hcapsnet_ext.functional import squash

EPS_PLACES: tuple[str, ...] = ("root", "length", "denominator", "square", "numerator")


@dataclass(frozen=True)
class Squash:
    """A squash of s [..., J, E] along other axes than E, or with its epsilon in another place.

    Args:
        over: The axes of a vector: "E", "J", "JE", or "" to squash each number alone.
        k: The constant in q / (k + q) · s / √q, where q is a vector's squared length.
        eps: A small number that is added at ``eps_at``.
        eps_at: "root" for √(q + eps), "length" for √q + eps, "denominator" for (k + q) √q + eps, "square"
            for q + eps throughout, or "numerator" for √(q + eps) / (k + q) · s.

    Examples:
        >>> Squash(over="")(torch.ones(1, 2))
        tensor([[0.5000, 0.5000]])
    """

    over: str = "E"
    k: float = 1.0
    eps: float = 0.0
    eps_at: str = "root"

    def __call__(self, s: Tensor) -> Tensor:
        if self.over == "J":
            return self._along_last_axis(s.mT).mT
        vectors = s.flatten(-2) if self.over == "JE" else s if self.over == "E" else s[..., None]
        return self._along_last_axis(vectors).reshape(s.shape)

    def _along_last_axis(self, s: Tensor) -> Tensor:
        if self.eps_at == "root":
            return squash(s, squash_k=self.k, eps=self.eps)
        # Half precision would round the epsilon to zero.
        wide = s.to(torch.promote_types(s.dtype, torch.float32))
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        q = length.square()
        if self.eps_at == "length":
            scale = q / (self.k + q) / (length + self.eps)
        elif self.eps_at == "denominator":
            scale = q / ((self.k + q) * length + self.eps)
        else:
            scale = (q + self.eps).sqrt() / (self.k + q + (self.eps if self.eps_at == "square" else 0))
        return (scale * wide).to(s.dtype)
