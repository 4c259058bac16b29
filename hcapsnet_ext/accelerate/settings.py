"""Finds the attributes and global variables that a layer's code names, so that a change is noticed."""

import contextlib
import dis
import enum
import functools
import hashlib
import inspect
import numbers
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_PLAIN = (type(None), bool, int, float, str, torch.dtype, enum.Enum, numbers.Number)
_CODE = (FunctionType, BuiltinFunctionType, MethodDescriptorType, type)
_LIBRARIES = {"torch", "numpy", "einops", "hcapsnet_ext", *sys.stdlib_module_names}
_DEEPEST = 3  # objects within objects, as in self.config.routing.iterations


def attribute(owner: Any, path: str) -> Any:
    """The value at a dotted path, or None."""
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


class Setting(NamedTuple):
    module: str  # the Python module of a global variable; empty for an attribute of the layer
    path: str

    def read(self, layer: nn.Module) -> Any:
        return attribute(sys.modules.get(self.module) if self.module else layer, self.path)


def is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (*_PLAIN, torch.device))


def summary(value: Any, depth: int = 0) -> Any:
    """What must stay equal for a rule to hold. It survives copying and pickling."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        return ("tensor", *value.shape)
    if isinstance(value, (list, tuple)):
        return tuple([summary(item, depth + 1) for item in value])
    if isinstance(value, dict):
        return tuple([(key, summary(item, depth + 1)) for key, item in value.items()])
    if isinstance(value, MethodType):
        return ("method", value.__func__.__name__)  # torch 2.11 cannot compile a test of the method's own
    if isinstance(value, functools.partial):
        return summary((value.func, value.args, value.keywords), depth)
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, _CODE):
        return value
    # `Reach` follows attributes by name, but cannot follow an index into a list or a dictionary.
    if 0 < depth <= _DEEPEST and not isinstance(value, (nn.Module, ModuleType)):
        return (type(value).__name__, summary(getattr(value, "__dict__", None), depth))
    return type(value).__name__


def _is_code(value: Any) -> bool:
    return callable(value) and not isinstance(value, nn.Module | MethodType)


def is_library(name: str | None) -> bool:
    return (name or "").split(".")[0] in _LIBRARIES


def _closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return values


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def global_names(function: FunctionType, *actions: str) -> set[str]:
    """The globals that a function's code would "LOAD", "STORE" or "DELETE"."""
    opnames = {f"{action}_GLOBAL" for action in actions} | ({"LOAD_NAME"} if "LOAD" in actions else set())
    steps = [step for code in _nested(function.__code__) for step in dis.get_instructions(code)]
    return {step.argval for step in steps if step.opname in opnames}


class Reach:
    """The values and functions that a layer's `forward` can reach by name. It errs towards too many."""

    def __init__(self, layer: nn.Module) -> None:
        self.settings: dict[Setting, Any] = {}
        self.callables: dict[Setting, Any] = {}
        self._functions: dict[FunctionType, None] = {}
        entry = getattr(layer, "_hcapsnet_entry", "forward")  # A method may be checked in its place.
        self._names, self._optional = {entry, "training"}, set[str]()
        known = None
        while known != (known := (len(self._names), len(self._functions))):
            self._visit_members(layer, Setting("", ""), 0)
            for function in list(self._functions):
                self._visit_globals(function)

    def fingerprint(self) -> str:
        """A hash that changes with the layer's code, and with the version of Python."""
        parts = [
            repr((code.co_code, code.co_names, [value for value in code.co_consts if is_plain(value)]))
            + repr([value for value in function.__defaults__ or () if is_plain(value)])
            for function in self._functions
            if not is_library(function.__globals__.get("__name__"))
            for code in _nested(function.__code__)
        ]
        return hashlib.sha256("".join(sorted(parts)).encode()).hexdigest()

    def enclosed_variables(self) -> list[str]:
        """The mutable objects that the code takes from enclosing functions, where no `Setting` looks."""
        return [
            name
            for function in self._functions
            if not is_library(function.__globals__.get("__name__"))
            for name, value in _closure_of(function).items()
            if not isinstance(value, (*_PLAIN, *_CODE, ModuleType, torch.device))
        ]

    def assigns_globals(self) -> bool:
        return any(
            global_names(function, "STORE", "DELETE")
            for function in self._functions
            if not is_library(function.__globals__.get("__name__"))
        )

    def _add_function(self, function: Any) -> None:
        if isinstance(function, functools.partial):
            function = function.func
        function = getattr(function, "__func__", None) or getattr(function, "fget", function)
        if not isinstance(function, FunctionType) or function in self._functions:
            return
        self._functions[function] = None
        self._add_function(getattr(function, "__wrapped__", None))
        if is_library(function.__globals__.get("__name__")) and function.__name__ != "forward":
            return
        if function.__globals__.get("__name__", "").startswith(__package__):
            return
        for value in _closure_of(function).values():
            self._add_function(value)
        for code in _nested(function.__code__):
            self._names.update(code.co_names)
            if {"getattr", "hasattr"} & set(code.co_names):
                texts = {text for text in code.co_consts if isinstance(text, str) and text.isidentifier()}
                self._names |= texts
                self._optional |= texts

    def _visit_globals(self, function: FunctionType) -> None:
        module = function.__globals__.get("__name__", "")
        if is_library(module):
            return
        for name in {name for code in _nested(function.__code__) for name in code.co_names}:
            if name in function.__globals__:
                self._visit(function.__globals__[name], Setting(module, name), 1, is_stored=False)

    def _visit_members(self, owner: Any, at: Setting, depth: int) -> None:
        is_module = isinstance(owner, nn.Module)
        children = dict(owner.named_children()) if is_module else {}
        for name in sorted(self._names | set(children) | ({"forward"} if at.path else set())):
            if name.startswith("__") or (is_module and name != "forward" and hasattr(nn.Module, name)):
                continue
            for base in type(owner).__mro__:
                self._add_function(vars(base).get(name))
            is_own_forward = name == "forward" and not at.path
            if not is_own_forward and (hasattr(owner, name) or name in self._optional):
                inner = Setting(at.module, f"{at.path}.{name}".lstrip("."))
                is_stored = not at.module and name in getattr(owner, "__dict__", ())
                self._visit(getattr(owner, name, None), inner, depth + (name not in children), is_stored)

    def _visit(self, value: Any, at: Setting, depth: int, is_stored: bool) -> None:
        self._add_function(value)
        if callable(value) and not isinstance(value, type):
            self.callables[at] = value
            self._add_function(None if isinstance(value, nn.Module) else type(value).__call__)
        # A function that the layer does not hold itself might not pickle. The fingerprint covers it.
        if not isinstance(value, ModuleType) and (is_stored or not _is_code(value)):
            self.settings[at] = value
        if (
            is_plain(value)
            or isinstance(value, Tensor | np.ndarray | list | tuple)
            or inspect.isroutine(value)
        ):
            return
        is_foreign = isinstance(value, ModuleType) and is_library(value.__name__)
        is_foreign |= isinstance(value, type) and is_library(value.__module__)
        if depth <= _DEEPEST and not is_foreign and type(value) is not dict:
            self._visit_members(value, at, depth)
