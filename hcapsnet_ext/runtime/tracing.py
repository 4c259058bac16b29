"""What the library has to know of torch's tracers."""

import functools
from typing import Any, cast

import torch
from torch.fx import Proxy

from hcapsnet_ext.runtime.torch_private import Function, run_while_tracing


@run_while_tracing
def is_exporting() -> bool:
    """Asked from outside the trace, where torch 2.11 answers yes for torch.compile too."""
    return torch.compiler.is_exporting()


def is_making_a_program() -> bool:
    """Whether this call is being traced into a program that can be saved."""
    return is_exporting() or torch.jit.is_tracing()


@run_while_tracing
def _is_in_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()


def is_exporting_to_onnx() -> bool:
    return (torch.compiler.is_compiling() or torch.jit.is_tracing()) and _is_in_onnx_export()


def _as_argument(tracer: Any, value: Any) -> Any:
    """A graph cannot hold a plain function, so that becomes an attribute, as a constant tensor does."""
    if not callable(value) or isinstance(value, (Proxy, torch.nn.Module)):
        return value
    name = tracer.get_fresh_qualname("_function")
    setattr(tracer.root, name, value)
    return tracer.create_proxy("get_attr", name, (), {})


def fx_leaf(function: Function) -> Function:
    """Make a module-level function one node under torch.fx.symbolic_trace, whose proxies have no shapes.

    torch.fx.wrap would do so only for callers inside the function's own module.
    """

    @functools.wraps(function)
    def leaf(*arguments: Any, **keywords: Any) -> Any:
        for value in (*arguments, *keywords.values()):
            if isinstance(value, Proxy):
                keywords = {name: _as_argument(value.tracer, given) for name, given in keywords.items()}
                return value.tracer.create_proxy("call_function", leaf, arguments, keywords)
        return function(*arguments, **keywords)

    return cast(Function, leaf)
