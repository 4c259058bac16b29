"""Registers a kernel as a torch operator that autograd, torch.compile and torch.func all accept."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("hcapsnet", "DEF")


def define(
    schema: str,
    *,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    setup_context: Callable[..., None],
    backward: Callable[..., Any],
    vmap: Callable[..., Any],
) -> Callable[..., Any]:
    """Define the operator ``hcapsnet::<schema>``, and return the function to call it through."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.hcapsnet, name).default
    for device in ("CPU", "CUDA"):
        _library.impl(name, kernel, device)
    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=_library)
    torch.library.register_vmap(operator, vmap, lib=_library)

    # torch.func refuses an operator's own formula, and takes the same one from a Function.
    function: Any = type(
        name,
        (torch.autograd.Function,),
        {
            "forward": staticmethod(lambda *arguments: operator(*arguments)),
            "setup_context": staticmethod(setup_context),
            "backward": staticmethod(backward),
            "generate_vmap_rule": True,
        },
    )

    def call(*arguments: Any) -> Any:
        return function.apply(*arguments) if under_transform() else operator(*arguments)

    return call


def under_transform() -> bool:
    """Whether a torch.func transform, such as grad or vmap, is running."""
    return torch._C._are_functorch_transforms_active()


def mapped_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """A vmap rule's argument, with the mapped axis in front whether it had one or not."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def gradient_of_backward(
    forward: Callable[..., tuple[Tensor, ...]],
    inputs: tuple[Tensor, ...],
    grad_outputs: tuple[Tensor, ...],
    grad_gradients: tuple[Tensor | None, ...],
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Second derivatives: differentiate the backward pass of ``forward`` by its inputs and grad_outputs."""

    def backward(inputs: tuple[Tensor, ...], grad_outputs: tuple[Tensor, ...]) -> Any:
        return torch.func.vjp(forward, *inputs)[1](grad_outputs)

    gradients, pull_back = torch.func.vjp(backward, inputs, grad_outputs)[:2]
    pairs = zip(gradients, grad_gradients, strict=True)
    return pull_back(tuple(torch.zeros_like(first) if given is None else given for first, given in pairs))
