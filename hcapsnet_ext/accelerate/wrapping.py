"""Makes a layer run its rule for the calls that were checked, and its own `forward` for any other."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor, nn

from hcapsnet_ext.accelerate.isolation import HOOKS
from hcapsnet_ext.accelerate.layouts import rearranged, shape_of
from hcapsnet_ext.accelerate.rule import MASKS, OUR_LAYOUTS, Rule
from hcapsnet_ext.accelerate.settings import Reach, Setting, summary
from hcapsnet_ext.runtime.backend import warn_once


def kind_of(value: Any) -> Any:
    """What an argument must have in common with the example's, apart from its shape."""
    if isinstance(value, Tensor):
        return ("tensor", "float" if value.is_floating_point() else str(value.dtype))
    return summary(value)


@dataclass(frozen=True)
class Case:
    """A rule, and the calls for which it is known to hold."""

    rule: Rule
    training: bool
    arguments: dict[str, Any]  # the `kind_of` each
    settings: dict[Setting, Any]  # the `summary` of each
    smallest: dict[str, int]  # of each size that may vary
    needs_plain_masks: bool  # only zeros and ones, and something kept in every sample

    def objection(self, layer: nn.Module, arguments: Mapping[str, Any]) -> str:
        """Why the rule may not hold for a call. The text is empty if the check covered the call."""
        for setting, value in self.settings.items():
            if summary(setting.read(layer)) != value:
                return f"`{setting.path}` has changed"
        if len(arguments) != len(self.arguments):
            return "it has other arguments than in the example"
        for name, kind in self.arguments.items():
            if name not in arguments or kind_of(arguments[name]) != kind:
                return f"the argument `{name}` is not as in the example"
        return self._objection_to_tensors(arguments)

    def _objection_to_tensors(self, arguments: Mapping[str, Any]) -> str:
        rule = self.rule
        unchecked = f"`{rule.capsules.name}` has a shape that was not checked"
        if arguments[rule.capsules.name].dim() != len(rule.capsules.layout):
            return unchecked
        sizes = rule.sizes_for(arguments)
        for letter, size in sizes.items():
            if size < self.smallest[letter] if letter in self.smallest else size != rule.sizes[letter]:
                return unchecked
        for role, (origin, name, layout, is_inverted) in rule.operands.items():
            if origin == "argument" and arguments[name].shape != shape_of(layout, sizes):
                return f"`{name}` has a shape that was not checked"
            if role in MASKS and self.needs_plain_masks:
                mask = rearranged(arguments[name], layout, OUR_LAYOUTS[role], sizes)
                if not (((mask == 0) | (mask == 1)).all() & (mask != int(is_inverted)).any(-1).all()):
                    return f"`{name}` masks a whole sample, or holds more than zeros and ones"
        return ""


@dataclass(frozen=True)
class Plan:
    """All that an accelerated layer stores. Users pickle it, so a change must keep old pickles opening."""

    names: tuple[str, ...]  # of the positional arguments
    defaults: dict[str, Any]
    fingerprint: str
    cases: tuple[Case, ...]

    def arguments_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**self.defaults, **dict(zip(self.names, args, strict=False)), **kwargs}

    def rule_for(self, layer: nn.Module, arguments: Mapping[str, Any], positional: int) -> Rule | str:
        """The rule that was checked for a call, or why there is none."""
        if positional > len(self.names):
            return "it has other arguments than in the example"
        if any([has_hooks(inner) for inner in list(layer.modules())[1:]]):
            return "one of its submodules has a hook"
        reasons = []
        for case in self.cases:
            if case.training == layer.training:
                reasons.append(case.objection(layer, arguments))
                if not reasons[-1]:
                    return case.rule
        if not reasons:
            return "its code has changed since it was saved, or the version of Python has"
        return reasons[0]


def warn_of_slow_path(name: str, reason: str) -> None:
    warn_once(
        f"{name} runs its own slow code, because {reason}. "
        "Call accelerate again to check the layer as it is used now"
    )


def has_hooks(module: nn.Module) -> bool:
    return any([len(getattr(module, hooks)) > 0 for hooks in HOOKS])


class Accelerated(nn.Module):
    """The first base of an accelerated layer's class. The layer's own class is the second."""

    _hcapsnet_original: type[nn.Module]
    _hcapsnet_plan: Plan

    def _hcapsnet_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plan = self._hcapsnet_plan
        arguments = plan.arguments_of(args, kwargs)
        found = plan.rule_for(self, arguments, len(args))
        if not isinstance(found, str):
            return found(self, arguments)
        warn_of_slow_path(type(self).__name__, found)
        return super().forward(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The class is made at run time, so pickle could not find it by name.
        return new_layer, (self._hcapsnet_original,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        plan = self._hcapsnet_plan
        if Reach(self).fingerprint() != plan.fingerprint:
            self._hcapsnet_plan = Plan(plan.names, plan.defaults, "", ())


@functools.cache
def _accelerated_class(original: Any) -> type[Accelerated]:
    def forward(self: Accelerated, *args: Any, **kwargs: Any) -> Any:
        return self._hcapsnet_forward(args, kwargs)

    # Trainers and exporters read the names of the arguments.
    forward.__signature__ = inspect.signature(original.forward)  # type: ignore[attr-defined]
    members = {"forward": forward, "_hcapsnet_original": original, "__module__": original.__module__}
    return type(original.__name__, (Accelerated, original), members)


def new_layer(original: type) -> Accelerated:
    """Pickles name this function."""
    return object.__new__(_accelerated_class(original))


def wrap(layer: nn.Module, plan: Plan) -> None:
    restore(layer)
    layer.__class__ = _accelerated_class(cast(type, type(layer)))
    vars(layer)["_hcapsnet_plan"] = plan


def restore(layer: nn.Module) -> None:
    """Give an accelerated layer its own class back."""
    if "_hcapsnet_original" in vars(type(layer)):
        layer.__class__ = vars(type(layer))["_hcapsnet_original"]
        vars(layer).pop("_hcapsnet_plan", None)
        vars(layer).pop("_hcapsnet_parts", None)
