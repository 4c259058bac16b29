"""The activation's two operators, over the last axis."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hcapsnet_ext import reference
from hcapsnet_ext.native import calls, guards, operators

_OPTIONS = "str activation, float squash_k, float eps"


def squash(s: Tensor, *options: Any) -> Tensor:
    """Run the kernel on checked arguments. The options are activation, squash_k and eps."""
    if not operators.can_bypass(s):
        return _forward_operator(s, *options)
    if s.requires_grad and torch.is_grad_enabled():
        return HcapsnetEagerSquash.apply(s, options)
    return calls.squash(s, None, *options)


class HcapsnetEagerSquash(torch.autograd.Function):
    """What the operator does, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, s: Tensor, options: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(s)
        ctx.options = options
        return calls.squash(s, None, *options)

    @staticmethod
    def backward(ctx: Any, grad_v: Tensor) -> Any:
        return _differentiate_forward(ctx, grad_v)[:2]


def _run(s: Tensor, grad_v: Tensor | None, activation: str, squash_k: float, eps: float) -> Tensor:
    guards.check_squash(s, grad_v, activation)
    return calls.squash(s, grad_v, activation, squash_k, eps)


def _fake(s: Tensor, grad_v: Tensor | None, activation: str, *_: float) -> Tensor:
    guards.check_squash(s, grad_v, activation)
    return s.new_empty(s.shape)


def _setup(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-3])
    ctx.options = inputs[-3:]


def _differentiate_forward(ctx: Any, grad_v: Tensor) -> Any:
    (s,) = ctx.saved_tensors
    run = _backward_operator if torch.is_grad_enabled() or not operators.can_bypass(s, grad_v) else _run
    return run(s, grad_v, *ctx.options), None, None, None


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


_forward_operator: Any = operators.define(
    f"squash(Tensor s, {_OPTIONS}) -> Tensor",
    kernel=lambda s, *options: _run(s, None, *options),
    fake=lambda s, *options: _fake(s, None, *options),
    setup_context=_setup,
    backward=_differentiate_forward,
    vmap=lambda info, dims, *arguments: _map(_forward_operator, info, dims, arguments),
)

_backward_operator: Any = operators.define(
    f"squash_backward(Tensor s, Tensor grad_v, {_OPTIONS}) -> Tensor",
    kernel=_run,
    fake=_fake,
    setup_context=_setup,
    backward=_differentiate_backward,
    vmap=lambda info, dims, *arguments: _map(_backward_operator, info, dims, arguments),
)
