"""Makes a layer that keeps its own `forward` run rules in place of some of its parts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from hcapsnet_ext.accelerate.parts import as_module, members_with, named_like, parts_of
from hcapsnet_ext.accelerate.settings import Reach, Setting
from hcapsnet_ext.accelerate.wrapping import Plan, restore, warn_of_slow_path


class Host(nn.Module):
    """The first base of the class of a layer with replaced parts. The layer's own class is the second."""

    _hcapsnet_original: type[nn.Module]
    _hcapsnet_parts: dict[Setting, Plan]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return new_host, (self._hcapsnet_original,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        original, plans = self._hcapsnet_original, {}
        for part, plan in self._hcapsnet_parts.items():
            if part not in parts_of(original) or (part.module and Reach(self).assigns_globals()):
                warn_of_slow_path(original.__name__, "its code has changed since it was saved")
            elif Reach(as_module(self, original, part)).fingerprint() == plan.fingerprint:
                plans[part] = plan
            else:
                plans[part] = replace(plan, fingerprint="", cases=())
        host(self, plans)


def _host_class(original: Any, members: dict[str, Any]) -> type[Host]:
    members = members | {"_hcapsnet_original": original, "__module__": original.__module__}
    return type(original.__name__, (Host, original), members)


def new_host(original: type) -> Host:
    """Pickles name this function."""
    return object.__new__(_host_class(original, {}))


def host(layer: nn.Module, plans: dict[Setting, Plan]) -> None:
    restore(layer)
    original = type(layer)
    replacements = {part: _following(plan, layer, part) for part, plan in plans.items()}
    layer.__class__ = _host_class(original, members_with(original, replacements))
    vars(layer)["_hcapsnet_parts"] = plans


def _following(plan: Plan, layer: nn.Module, part: Setting) -> Callable:
    """A function that runs the plan's rule for the calls that were checked, and the part for any other."""
    own, name = parts_of(type(layer))[part], f"`{part.path}` of {type(layer).__name__}"
    alone = None
    if isinstance(own, staticmethod):
        own, alone = own.__func__, nn.Module()

    def run(*args: Any, **kwargs: Any) -> Any:
        owner, given = (args[0], args[1:]) if alone is None else (alone, args)
        arguments = plan.arguments_of(given, kwargs)
        found = plan.rule_for(owner, arguments, len(given))
        if not isinstance(found, str):
            return found(owner, arguments)
        warn_of_slow_path(name, found)
        return own(*args, **kwargs)

    return named_like(own, run)
