"""Gives FlopCounterMode the operators' formulas once a user imports it, since that import is slow."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_COUNTER = "torch.utils.flop_counter"
_waiting: list[tuple[Any, Callable[..., int]]] = []


def register(operator: Any, formula: Callable[..., int]) -> None:
    _waiting.append((operator, formula))
    if _COUNTER in sys.modules:
        _hand_over(sys.modules[_COUNTER])


def _hand_over(counter: ModuleType) -> None:
    while _waiting:
        operator, formula = _waiting.pop()
        counter.register_flop_formula(operator, get_raw=True)(formula)


class _AfterImport:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_hand_over(module: ModuleType) -> None:
                execute(module)
                _hand_over(module)

            spec.loader.exec_module = execute_and_hand_over
        return spec


if _COUNTER not in sys.modules:
    sys.meta_path.insert(0, _AfterImport)
