"""Runs a copy of the model once, to find the modules that may route and the arguments that they get."""

import contextlib
import inspect
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hcapsnet_ext.accelerate.isolation import cloned, copy_of, map_tensors
from hcapsnet_ext.accelerate.operations import name_of
from hcapsnet_ext.accelerate.parts import as_module, calling, members_with, named_like, parts_of
from hcapsnet_ext.accelerate.settings import Reach, Setting
from hcapsnet_ext.accelerate.wrapping import restore

COUPLINGS = ("softmax", "log_softmax", "exp", "sigmoid")
_LENGTHS = ("sqrt", "rsqrt", "norm", "vector_norm", "pow", "square", "normalize", "cosine_similarity")


class Call(NamedTuple):
    arguments: dict[str, Any]  # by name, the positional ones first
    positional: int

    def run(self, function: Any) -> Any:
        keywords = dict(list(self.arguments.items())[self.positional :])
        return function(*list(self.arguments.values())[: self.positional], **keywords)

    def given(self, changed: Mapping[str, Any]) -> "Call":
        return Call({**self.arguments, **changed}, self.positional)

    @classmethod
    def of(cls, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        names = cls.names_of(module)
        names += tuple(f"argument {index}" for index in range(len(names), len(args)))
        return cls(dict(zip(names, args, strict=False)) | kwargs, len(args))

    @staticmethod
    def names_of(module: nn.Module) -> tuple[str, ...]:
        parameters = inspect.signature(module.forward).parameters.values()
        return tuple(parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL)


@dataclass
class Candidate:
    class_name: str
    calls: list[Call] = field(default_factory=list)
    operations: Counter[str] = field(default_factory=Counter)  # of one call, with its submodules'

    def add(self, call: Call, names: list[str]) -> None:
        if any(name in COUPLINGS for name in names):
            self.operations |= Counter(names)
            self.calls.append(call)

    @property
    def looks_like_routing(self) -> bool:
        """Whether its user would ask why it was left. A decoder also takes lengths and one softmax."""
        iterates = max(self.operations[name] for name in COUPLINGS) > 1 and self.takes_lengths
        is_named = re.search("caps|rout", self.class_name, re.IGNORECASE) is not None
        return iterates or (is_named and self.operations["softmax"] > 0)

    @property
    def convolves(self) -> bool:
        return any(name.startswith(("conv", "unfold")) for name in self.operations)

    @property
    def takes_lengths(self) -> bool:
        return any(self.operations[name] for name in _LENGTHS)


class _Names(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(name_of(function))
        return function(*args, **(kwargs or {}))


def find_candidates(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Candidate]:
    """The modules that compute anything like couplings, by name, each before its submodules."""
    model, recorder = copy_of(model), _Names()
    found: dict[str, Candidate] = {}

    def watch(name: str, module: nn.Module) -> None:
        candidate, forward = Candidate(type(module).__name__), module.forward
        found[name] = candidate

        def recording(*args: Any, **kwargs: Any) -> Any:
            given, start = cloned((args, kwargs)), len(recorder.names)
            result = forward(*args, **kwargs)
            candidate.add(Call.of(module, *given), recorder.names[start:])
            return result

        recording.__signature__ = inspect.signature(forward)  # type: ignore[attr-defined]
        module.forward = recording  # Unlike a hook, this also sees a direct call of `forward`.

    for name, module in model.named_modules():
        restore(module)
        if not type(module).__module__.startswith(("torch.", "hcapsnet_ext.")):
            watch(name, module)
    try:
        with torch.no_grad(), recorder:
            model(*cloned(args), **cloned(kwargs))
    except Exception as error:
        raise ValueError(
            f"the model cannot run the example inputs: {type(error).__name__}: {error}"
        ) from error
    return {
        name: candidate
        for name, candidate in found.items()
        if candidate.calls and (candidate.takes_lengths or candidate.looks_like_routing)
    }


@dataclass
class Part(Candidate):
    """A method or a function that a layer calls."""

    module: nn.Module = field(default_factory=nn.Module)  # whose `forward` it is
    callers: set[Setting] = field(default_factory=set)
    other_calls: list[Call] = field(default_factory=list)  # in the mode that the layer is not in


def find_parts(layer: nn.Module, calls: list[Call]) -> dict[Setting, Part]:
    """The parts that look like routing, each before those that it calls. This changes the layer."""
    original, recorder, training = type(layer), _Names(), layer.training
    found: dict[Setting, Part] = {}
    running: list[Setting] = []
    replacements: dict[Setting, Callable] = {}
    # A method whose function is replaced reads a copy of its globals, which an assignment would miss.
    keeps_globals = Reach(layer).assigns_globals()
    members = {at: member for at, member in parts_of(original).items() if not (at.module and keeps_globals)}

    def watching(at: Setting, member: Any) -> Callable:
        is_static = isinstance(member, staticmethod)

        def recording(*args: Any, **kwargs: Any) -> Any:
            if at not in found:
                module = copy_of(as_module(layer, original, at)).train(training)
                found[at] = Part(at.path, module=module, callers=set(running))
            given = map_tensors(_telling_copy, (args if is_static else args[1:], kwargs))
            call, start = Call.of(found[at].module, *given), len(recorder.names)
            running.append(at)
            result = (member.__func__ if is_static else calling(member, replacements))(*args, **kwargs)
            running.pop()
            found[at].callers &= set(running)
            if layer.training == training:
                found[at].add(call, recorder.names[start:])
            else:
                found[at].other_calls.append(call)
            return result

        return named_like(member.__func__ if is_static else member, recording)

    replacements |= {at: watching(at, member) for at, member in members.items()}

    def run(mode: bool) -> None:
        with torch.no_grad(), recorder:
            for call in calls:
                Call(cloned(call.arguments), call.positional).run(layer.train(mode).forward)

    try:
        layer.__class__ = type(original.__name__, (original,), members_with(original, replacements))
        run(training)
    except Exception:  # The layer does not work as a subclass.
        return {}
    with contextlib.suppress(Exception):  # Batch normalisation, for one, cannot train on a single sample.
        run(not training)
    return {at: part for at, part in found.items() if part.calls and part.looks_like_routing}


def _telling_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Logits and biases often start as zeros, which a probe would take for a mask."""
    is_blank = tensor.is_floating_point() and not tensor.any()
    return torch.randn_like(tensor) if is_blank else tensor.detach().clone()
