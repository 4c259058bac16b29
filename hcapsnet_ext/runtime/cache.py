"""Remembers what follows from a call's shapes and options, which costs more than a small kernel."""

import functools
from typing import Any, cast

from hcapsnet_ext.runtime.precision import autocast_dtype
from hcapsnet_ext.runtime.torch_private import Function, describe_plain

_MOST_ENTRIES = 4096
_PLAIN_TYPES = frozenset((bool, int, float, str, type(None)))
entries: dict[tuple[Any, ...], Any] = {}


def remember(key: tuple[Any, ...], value: Any) -> Any:
    if len(entries) >= _MOST_ENTRIES:
        entries.clear()
    entries[key] = value
    return value


def by_shapes(check: Function) -> Function:
    """Cache ``check(tensors, options)``, which takes a user's arguments and reads no tensor's values."""

    @functools.wraps(check)
    def cached(tensors: tuple[Any, ...], options: tuple[Any, ...] = ()) -> Any:
        described = describe_plain(tensors)
        if described is None or described[0] is None:
            return check(tensors, options)
        types = tuple(map(type, options))  # since True == 1 == 1.0, and a check tells them apart
        if not _PLAIN_TYPES.issuperset(types):
            return check(tensors, options)
        key = (check, described, options, types, autocast_dtype(tensors[0]))
        return entries.get(key) or remember(key, check(tensors, options))

    return cast(Function, cached)
