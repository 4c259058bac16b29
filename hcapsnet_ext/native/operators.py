"""Registers a kernel as a torch operator that autograd, torch.compile and torch.func all accept."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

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
    """Define the operator ``hcapsnet::<schema>``, and return it.

    torch.library.register_autograd is not used: torch.func refuses its formulas, and it drops forward-mode
    tangents without a word. A Function inside the operator serves both, in exported programs too.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.hcapsnet, name).default
    tensor_places = [at for at, entry in enumerate(operator._schema.arguments) if "Tensor" in str(entry.type)]

    def forward(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    def jvp(*_: Any) -> None:
        raise NotImplementedError(f'{operator} has no forward-mode derivative; use backend="reference"')

    rules: dict[str, Callable[..., Any]] = {
        "forward": forward,
        "setup_context": setup_context,
        "backward": backward,
        "jvp": jvp,
        "vmap": vmap,
    }
    function: Any = type(
        f"Hcapsnet{name.title().replace('_', '')}",
        (torch.autograd.Function,),
        {key: staticmethod(rule) for key, rule in rules.items()},
    )

    def record(*arguments: Any) -> Any:
        differentiated = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        if differentiated or in_forward_mode():
            return function.apply(*arguments)
        # Compiled graphs come this way, and are spared a second trip through the dispatcher.
        run = kernel if can_bypass(*[arguments[at] for at in tensor_places]) else forward
        return run(*arguments)

    _library.impl(name, kernel, "CPU")
    _library.impl(name, kernel, "CUDA")
    _library.impl(name, record, "Autograd")
    _library.impl(name, function.apply, "FuncTorchDynamicLayerFrontMode")
    torch.library.register_fake(operator, fake, lib=_library)
    return operator


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, as under torch.func.jvp."""
    return forward_ad._current_level >= 0


def _keys_other_than(*names: str) -> int:
    mask = 0
    for name in names:
        mask |= torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr()
    return ~mask


_UNUSUAL_KEYS = _keys_other_than(
    "CPU", "CUDA", "AutogradCPU", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView", "BackendSelect"
)


def can_bypass(*tensors: Tensor | None) -> bool:
    """Whether the dispatcher would add nothing to a call but time, more than a tiny call's kernels take.

    That holds for ordinary tensors, with no tracer, transform, mode or profiler watching.
    """
    if torch.compiler.is_compiling() or profiler._is_profiler_enabled or in_forward_mode():
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        if tensor is not None:
            keys |= torch._C._dispatch_keys(tensor).raw_repr()
    return not (keys & _UNUSUAL_KEYS or torch.overrides.has_torch_function(tensors))


def mapped_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """A vmap rule's argument, with the mapped axis in front whether it had one or not."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


@contextmanager
def _without_saved_tensor_hooks() -> Iterator[None]:
    """torch.func refuses to run under hooks such as save_on_cpu."""
    autograd: Any = torch._C._autograd
    suspended = []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        suspended.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(suspended):
            autograd._push_saved_tensors_default_hooks(*hooks)


def gradient_of_backward(
    forward: Callable[..., tuple[Tensor, ...]],
    inputs: tuple[Tensor, ...],
    grad_outputs: tuple[Tensor, ...],
    grad_gradients: tuple[Tensor | None, ...],
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Second derivatives: differentiate the backward pass of ``forward`` by its inputs and grad_outputs."""

    def backward(inputs: tuple[Tensor, ...], grad_outputs: tuple[Tensor, ...]) -> Any:
        return torch.func.vjp(forward, *inputs)[1](grad_outputs)

    with _without_saved_tensor_hooks():
        gradients, pull_back = torch.func.vjp(backward, inputs, grad_outputs)[:2]
        pairs = zip(gradients, grad_gradients, strict=True)
        return pull_back(tuple(torch.zeros_like(first) if given is None else given for first, given in pairs))
