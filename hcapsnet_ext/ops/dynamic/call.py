"""The records that describe one call of dynamic routing."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hcapsnet_ext.ops.votes.checks import Sizes
from hcapsnet_ext.runtime import binary

Activation = str | Callable[[Tensor], Tensor] | None
Coupling = Callable[[Tensor], Tensor] | None
Detach = bool | Literal["agreement"]


class Tensors(NamedTuple):
    u: Tensor  # the votes themselves, where there is no weight
    weight: Tensor | None
    bias: Tensor | None
    logits: Tensor | None
    input_mask: Tensor | None
    output_mask: Tensor | None


DIFFERENTIABLE = ("u", "weight", "bias", "logits")
PER_SAMPLE = ("u", "logits", "input_mask", "output_mask")


class Rule(NamedTuple):
    """All the options of `dynamic_routing`."""

    iterations: int
    softmax_over: str
    mask_after_softmax: bool
    detach: Detach
    leaky: bool
    activation: Activation
    squash_k: float
    eps: float
    return_coupling: bool
    batch_mean: bool = False
    coupling: Coupling = None
    accumulate: bool = True
    similarity: str = "dot"


class Options(NamedTuple):
    """The options that the fused kernels take. Each is also an argument in both operators' schemas."""

    iterations: int
    softmax_over: str
    mask_after_softmax: bool
    detach: bool
    leaky: bool
    activation: Activation
    squash_k: float
    eps: float
    return_coupling: bool
    batch_mean: bool
    accumulate: bool = True


class Pass(NamedTuple):
    """The results' dtype, and what the forward pass keeps for the backward pass."""

    dtype: torch.dtype
    keep_state: bool  # None in a program from before it was an argument of the backward operator
    every_iteration: bool  # else the last one alone


class BackwardTensors(NamedTuple):
    u: Tensor
    weight: Tensor | None
    bias: Tensor | None
    logits: Tensor | None
    input_mask: Tensor | None
    output_mask: Tensor | None
    state: Tensor
    grad_v: Tensor
    grad_coupling: Tensor | None

    def of_forward(self) -> Tensors:
        return Tensors._make(self[: len(Tensors._fields)])


class Wants(NamedTuple):
    wants_u: bool
    wants_weight: bool
    wants_bias: bool
    wants_logits: bool

    def names(self) -> list[str]:
        return [name for name, is_wanted in zip(DIFFERENTIABLE, self, strict=True) if is_wanted]


class Call(NamedTuple):
    """A call as the kernels take it.

    u is [B, I, D] with a weight [I, J, E, D] or [1, J or 1, E, D], or votes [B, I, J, E] without one.
    Logits are [B, I, J], and the masks [B, I] and [B, J].
    """

    tensors: Tensors
    options: Options
    dtype: torch.dtype  # of the results

    def sizes(self) -> Sizes:
        u, weight, _, logits, _, _ = self.tensors
        shape = u.shape
        if weight is None:
            return Sizes((shape[0],), shape[1], shape[3], shape[2], shape[3])
        _, outputs, out_dim, _ = weight.shape
        return Sizes((shape[0],), shape[1], shape[2], outputs if logits is None else logits.shape[2], out_dim)

    def form(self) -> str:
        u, weight, _, logits, _, _ = self.tensors
        if weight is None:
            return "votes"
        matrices, (_, inputs, _) = weight.shape, u.shape
        if matrices[0] != 1:
            return "dense"
        # A lone input would leave the lanes of the CPU's direct form empty.
        is_lone = isinstance(inputs, int) and inputs == 1 and binary.uses_cpu_kernels(u)
        if is_lone and (logits is None or logits.shape[2] == matrices[1]):
            return "dense"
        return "one_matrix" if matrices[1] == 1 else "output_matrices"

    def needs_every_iteration(self, wanted: Sequence[str]) -> bool:
        """With detached votes, only the bias and the logits have gradients from earlier iterations."""
        return not self.options.detach or "bias" in wanted or "logits" in wanted
