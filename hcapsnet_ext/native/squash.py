"""The activation's two operators, over the last axis."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hcapsnet_ext import reference
from hcapsnet_ext.native import calls, operators

_OPTIONS = "str activation, float squash_k, float eps"


def _setup(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-3])
    ctx.options = inputs[-3:]


def _differentiate_squash(ctx: Any, grad_v: Tensor) -> Any:
    return squash_backward(*ctx.saved_tensors, grad_v, *ctx.options), None, None, None


def _differentiate_backward(ctx: Any, grad_gradient: Tensor) -> Any:
    s, grad_v = ctx.saved_tensors
    activation, squash_k, eps = ctx.options

    def forward(s: Tensor) -> tuple[Tensor]:
        return (reference.squash(s, activation=activation, squash_k=squash_k, eps=eps),)

    by_inputs, by_grad_outputs = operators.gradient_of_backward(forward, (s,), (grad_v,), (grad_gradient,))
    return *by_inputs, *by_grad_outputs, None, None, None


def _map(operator: Any, info: Any, dims: Sequence[Any], arguments: Sequence[Any]) -> tuple[Tensor, int]:
    pairs = zip(arguments[:-3], dims, strict=False)
    tensors = [operators.mapped_first(tensor, dim, info.batch_size) for tensor, dim in pairs]
    return operator(*tensors, *arguments[-3:]), 0


squash = operators.define(
    f"squash(Tensor s, {_OPTIONS}) -> Tensor",
    kernel=lambda s, *options: calls.squash(s, None, *options),
    fake=lambda s, *_: s.new_empty(s.shape),
    setup_context=_setup,
    backward=_differentiate_squash,
    vmap=lambda info, dims, *arguments: _map(torch.ops.hcapsnet.squash, info, dims, arguments),
)

squash_backward = operators.define(
    f"squash_backward(Tensor s, Tensor grad_v, {_OPTIONS}) -> Tensor",
    kernel=calls.squash,
    fake=lambda s, *_: s.new_empty(s.shape),
    setup_context=_setup,
    backward=_differentiate_backward,
    vmap=lambda info, dims, *arguments: _map(torch.ops.hcapsnet.squash_backward, info, dims, arguments),
)
