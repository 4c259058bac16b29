"""Lets a user's code run without changing the user's model or random generators."""

import contextlib
import copy
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def check_plain_module(name: str, module: Any) -> None:
    """Refuse wrappers and scripted modules, because their copies would still call the original."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module, got {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"{name} is a TorchScript module; pass the module that it was made from")
    for inner in module.modules():
        is_compiled = hasattr(inner, "_orig_mod") or getattr(inner, "_compiled_call_impl", None) is not None
        if is_compiled or isinstance(inner, nn.parallel.DistributedDataParallel):
            raise TypeError(f"{name} is compiled or wrapped in DistributedDataParallel; do that afterwards")


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The value with each tensor replaced, also inside lists, tuples and dictionaries."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def cloned(value: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().clone(), value)


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy, even of a model that holds what `deepcopy` refuses, such as activations or a lock."""
    modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
    memo: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    for module in modules:
        for tensor in tensors_in(vars(module)):
            if not tensor.is_leaf:
                memo[id(tensor)] = tensor.detach().clone()
    for module in modules:
        for name, value in vars(module).items():
            with contextlib.suppress(Exception):
                value = copy.deepcopy(value, memo)
            vars(memo[id(module)])[name] = value
    return memo[id(model)]


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters, buffers and plain tensor attributes of a module and its submodules, by path."""
    found: dict[str, Tensor] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    for prefix, owner in module.named_modules():
        for name, value in vars(owner).items():
            if isinstance(value, Tensor):
                found[f"{prefix}.{name}".lstrip(".")] = value
    return found


def widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def float64_copy(module: nn.Module) -> nn.Module:
    module = copy_of(module)
    for tensor in own_tensors(module).values():
        tensor.grad, tensor.data = None, widened(tensor.data)
    return module


@contextlib.contextmanager
def leaving_no_trace(*models: nn.Module) -> Iterator[None]:
    """Restores the random generators and buffers, and hides the warnings that a user's code would repeat."""
    states = random.getstate(), np.random.get_state()
    # A copy of a model still reaches the original through a lambda that it holds.
    buffers = [each for model in models for each in model.buffers() if not nn.parameter.is_lazy(each)]
    saved = cloned(buffers)
    # Asking for a GPU's generator would start CUDA in a program that does not use it.
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices), torch.inference_mode(False), warnings.catch_warnings():
            # Our own warnings are given only once, so they must not be lost here.
            warnings.filterwarnings("ignore", message="(?!hcapsnet:)")
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for buffer, before in zip(buffers, saved, strict=True):
            if buffer.layout == torch.strided and not buffer.is_meta and not torch.equal(buffer, before):
                buffer.data = before


def seed(number: int) -> None:
    """Seed just the generators that `leaving_no_trace` restores."""
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(number)


@contextlib.contextmanager
def float64_by_default() -> Iterator[None]:
    """Many layers make their logits with `torch.zeros`, which takes the default dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
