"""The parts of a layer: its methods, and the functions that those call by a global name.

A part is replaced in a subclass that only this layer has, so the user's class and globals stay as they are.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from torch import nn

from hcapsnet_ext.accelerate.settings import Setting, global_names, is_library
from hcapsnet_ext.accelerate.wrapping import warn_of_slow_path


def _is_users(value: Any) -> bool:
    return isinstance(value, FunctionType) and not is_library(value.__globals__.get("__name__"))


def _members(original: type) -> dict[str, Any]:
    members = {name: value for base in reversed(original.__mro__) for name, value in vars(base).items()}
    return {name: value for name, value in members.items() if not name.startswith("__")}


def _globals_of(method: Any) -> dict[Setting, Any]:
    """The globals that a method reads. There are none for a method that cannot run on a copy of them."""
    if not _is_users(method):
        return {}
    module, names = method.__globals__.get("__name__", ""), global_names(method, "LOAD")
    is_imported = getattr(sys.modules.get(module), "__dict__", None) is method.__globals__
    if not is_imported or not {"globals", "eval", "exec"}.isdisjoint(names):
        return {}
    return {Setting(module, name): method.__globals__.get(name) for name in sorted(names)}


def parts_of(original: type) -> dict[Setting, Any]:
    """Each part of a class as a member of a class, so that a plain function is a static method."""
    parts = {}
    for name, member in _members(original).items():
        if name != "forward" and _is_users(member.__func__ if isinstance(member, staticmethod) else member):
            parts[Setting("", name)] = member
        parts |= {at: staticmethod(value) for at, value in _globals_of(member).items() if _is_users(value)}
    return parts


def as_module(layer: nn.Module, original: type, part: Setting) -> nn.Module:
    """A module whose `forward` is the part. For a method, it shares the layer's attributes."""
    member = parts_of(original)[part]
    if isinstance(member, staticmethod):
        return type(part.path, (nn.Module,), {"forward": member})()
    module: nn.Module = object.__new__(_class_that_enters_at(original, part.path))
    vars(module).update(vars(layer))
    return module


@functools.cache
def _class_that_enters_at(original: Any, method: str) -> Any:
    members = {"forward": getattr(original, method), "_hcapsnet_entry": method}
    return type(original.__name__, (original,), members | {"__module__": original.__module__})


def members_with(original: type, replacements: Mapping[Setting, Callable]) -> dict[str, Any]:
    """The members of a subclass in which other functions stand for some parts."""
    members = {}
    for name, member in _members(original).items():
        if replacement := replacements.get(Setting("", name)):
            members[name] = staticmethod(replacement) if isinstance(member, staticmethod) else replacement
        elif not replacements.keys().isdisjoint(_globals_of(member)):
            members[name] = calling(member, replacements)
    return members


def calling(method: Any, replacements: Mapping[Setting, Callable]) -> Callable:
    """The method's own code on a copy of its globals, in which some functions are replaced."""
    known = tuple(_globals_of(method).items())
    if not any(at in replacements for at, _ in known):
        return method
    scope = {at.path: replacements.get(at, value) for at, value in known if at.path in method.__globals__}
    # With `__name__` in the scope, `torch.compile` would look the globals up in the user's module.
    scope |= {"__builtins__": method.__builtins__, "__package__": method.__globals__.get("__package__")}
    copy = FunctionType(method.__code__.replace(), scope, None, method.__defaults__, method.__closure__)
    copy.__kwdefaults__ = method.__kwdefaults__

    def run(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for at, value in known:
            if at.read(self) is not value:
                warn_of_slow_path(type(self).__name__, f"`{at.path}` has changed")
                return method(self, *args, **kwargs)
        return copy(self, *args, **kwargs)

    return named_like(method, run)


def named_like(function: Any, replacement: Any) -> Callable:
    """Unlike `functools.wraps`, this leaves no link that a compiler could follow to the original."""
    replacement.__name__, replacement.__signature__ = function.__name__, inspect.signature(function)
    return replacement
