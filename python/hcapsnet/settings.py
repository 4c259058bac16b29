"""Typed settings: frozen dataclasses whose fields can be set from JSON or from the command line."""

import dataclasses
import json
import types
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from msgspec import DecodeError, Meta
from msgspec.json import decode

from hcapsnet.errors import UsageError, check_names

T = TypeVar("T", bound="Settings")

# The types of fields that have a range. A message about a wrong value quotes the description.
Count = Annotated[int, Meta(ge=1, description="a whole number of at least 1")]
CountOrZero = Annotated[int, Meta(ge=0, description="a whole number of at least 0")]
Positive = Annotated[float, Meta(gt=0, description="a number above 0")]
NonNegative = Annotated[float, Meta(ge=0, description="a number of at least 0")]
Share = Annotated[float, Meta(ge=0, le=1, description="a number between 0 and 1")]

_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    type(None): "null",
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The base of recipes and architectures. A subclass is a frozen dataclass whose fields have defaults.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class Sizes(Settings):
        ...     layers: Count = 2
        >>> Sizes().updated({"layers": "3"})
        Sizes(layers=3)
    """

    def __post_init__(self) -> None:
        vars(self).update(parse_settings(vars(self), type(self)))

    @classmethod
    def names(cls) -> list[str]:
        """The names of the fields."""
        return [field.name for field in dataclasses.fields(cls)]

    def updated(self: T, changes: Mapping[str, Any]) -> T:
        """A copy with `changes`, which maps a field's name to a value of its type or to that value's text."""
        return dataclasses.replace(self, **parse_settings(changes, type(self)))

    def to_dict(self) -> dict[str, Any]:
        """The fields as the plain values that JSON holds."""
        return json.loads(json.dumps(dataclasses.asdict(self)))

    def require(self, name: str, holds: bool, requirement: str) -> None:
        """For `__post_init__`: unless `holds`, say that the field `name` must be `requirement`."""
        if not holds:
            raise UsageError(f"{name} must be {requirement}, not {getattr(self, name)!r}")


def parse_settings(given: Mapping[str, Any], *classes: type[Settings]) -> dict[str, Any]:
    """`given`, with each value converted to the type of the field of that name in one of `classes`."""
    check_names("setting", given, [name for kind in classes for name in kind.names()])
    hints = ChainMap(*(get_type_hints(kind, include_extras=True) for kind in classes))
    return {name: _parse(name, value, hints[name]) for name, value in given.items()}


def _parse(name: str, value: Any, hint: Any) -> Any:
    """Text is read as JSON, or else as itself, or else as a list without its brackets."""
    readings = [value]
    if isinstance(value, str):
        readings = [_decode(value), value, [_decode(part.strip()) for part in value.split(",")]]
    for reading in readings:
        with suppress(TypeError, DecodeError):  # through JSON, which has no NaN or infinity
            return decode(json.dumps(reading), type=hint)
    raise UsageError(f"{name} must be {_describe(hint)}, not {value!r}")


def _decode(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except (ValueError, RecursionError):
        return text


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return arguments[1].description
    if origin in (Union, types.UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is tuple:
        return "[" + ", ".join("..." if item is ... else _describe(item) for item in arguments) + "]"
    return _TYPE_NAMES[hint]
