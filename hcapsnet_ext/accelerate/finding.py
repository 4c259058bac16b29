"""Runs a copy of the model once, to find the modules that may route and the arguments that they get."""

import inspect
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hcapsnet_ext.accelerate.isolation import cloned, copy_of
from hcapsnet_ext.accelerate.operations import name_of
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
            operations = Counter(recorder.names[start:])
            if any(operations[coupling] for coupling in COUPLINGS):
                candidate.operations |= operations
                candidate.calls.append(Call.of(module, *given))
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
