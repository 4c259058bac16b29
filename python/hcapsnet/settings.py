"""Typed settings: frozen dataclasses whose fields can be set from JSON or from the command line."""

import dataclasses
import difflib
import json
import types
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec

from hcapsnet.errors import UsageError

T = TypeVar("T", bound="Settings")

_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    type(None): "null",
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """Base of recipes and architectures. Every field has a default, so that older runs still open."""

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    def updated(self: T, changes: Mapping[str, Any]) -> T:
        """A copy with `changes`, each a value of the field's type or its JSON text."""
        check_names(changes, self.names())
        hints = get_type_hints(type(self))
        return dataclasses.replace(self, **{k: _parse(k, value, hints[k]) for k, value in changes.items()})

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(dataclasses.asdict(self)))

    def require(self, name: str, holds: bool, requirement: str) -> None:
        if not holds:
            raise UsageError(f"{name} must be {requirement}, not {getattr(self, name)!r}")

    def require_at_least(self, minimum: float, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            self.require(name, value is None or value >= minimum, f"at least {minimum}")

    def require_fraction(self, *names: str) -> None:
        for name in names:
            self.require(name, 0 <= getattr(self, name) <= 1, "between 0 and 1")


def check_names(given: Mapping[str, Any], known: list[str]) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the settings are {', '.join(known)}"
            raise UsageError(f"unknown setting {name!r}; {hint}")


def _parse(name: str, value: Any, hint: Any) -> Any:
    """Text is JSON, or else itself, or else a list without its brackets."""
    readings = [value]
    if isinstance(value, str):
        readings = [_decode(value), value, [_decode(part.strip()) for part in value.split(",")]]
    for reading in readings:
        with suppress(TypeError, msgspec.DecodeError):  # through JSON, which has no NaN or infinity
            return msgspec.json.decode(json.dumps(reading), type=hint)
    raise UsageError(f"{name} must be {_describe(hint)}, not {value!r}")


def _decode(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is tuple:
        return "[" + ", ".join("..." if item is ... else _describe(item) for item in arguments) + "]"
    return _TYPE_NAMES[hint]
