"""`accelerate`: decides which modules to search, and replaces them only once every search has ended."""

import inspect
from dataclasses import replace
from typing import Any

from torch import nn

from hcapsnet_ext.accelerate import isolation
from hcapsnet_ext.accelerate.checking import Mismatch, check_in_own_dtypes
from hcapsnet_ext.accelerate.finding import Call, find_candidates, find_parts
from hcapsnet_ext.accelerate.hosting import host
from hcapsnet_ext.accelerate.probing import Probe, Refusal, bare_copy, probes_of, refuse_unless_replaceable
from hcapsnet_ext.accelerate.report import Replacement, Report, description_of, equivalent_call
from hcapsnet_ext.accelerate.rule import Rule
from hcapsnet_ext.accelerate.search import search
from hcapsnet_ext.accelerate.settings import Reach, Setting, is_plain
from hcapsnet_ext.accelerate.timing import seconds_per_step
from hcapsnet_ext.accelerate.wrapping import Case, Plan, has_hooks, kind_of, wrap
from hcapsnet_ext.layers.routed import RoutedLayer

_MODES = {True: "in training", False: "in evaluation"}


def accelerate(model: nn.Module, /, *example_args: Any, **example_kwargs: Any) -> Report:
    """Find a model's routing layers, and make them run on the kernels. The model is changed in place.

    A layer is replaced only if one of the library's routings gives the same outputs and gradients, with
    random weights of several sizes, in training and in evaluation. The layer keeps its parameters, their
    names and the shapes of its results, so checkpoints and optimisers go on working. A later call that the
    check did not cover runs the layer's own code, with a `SlowPathWarning`. If a layer cannot be
    replaced whole, a method or a function in which it routes is replaced for that layer alone.

    Args:
        model: Any module, which may itself be the routing layer.
        example_args: The positional arguments of one call of the model, which a copy of the model runs.
        example_kwargs: The keyword arguments of that call.

    Returns:
        A `Report` of the layers that were replaced, with their times, and of those that were left.

    Raises:
        ValueError: If the model cannot run the example, or has no routing. The model is then unchanged.

    Examples:
        >>> import torch
        >>> class Capsules(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.weight = torch.nn.Parameter(torch.randn(6, 3, 5, 4))
        ...     def forward(self, u):
        ...         votes = torch.einsum("ijed,bid->bije", self.weight, u)
        ...         logits = torch.zeros_like(votes[..., :1])
        ...         for _ in range(3):
        ...             s = (logits.softmax(2) * votes).sum(1, keepdim=True)
        ...             length = s.norm(dim=-1, keepdim=True)
        ...             v = s * length / (1 + length**2)
        ...             logits = logits + (votes * v).sum(-1, keepdim=True)
        ...         return v.squeeze(1)
        >>> report = accelerate(Capsules(), torch.randn(2, 6, 4))
        >>> print(report.replaced[""].call)
        RoutingCapsules.from_weight(layer.weight, "I J E D", 3, eps=0)
    """
    isolation.check_plain_module("model", model)
    plans: dict[str, Plan] = {}
    replaced: dict[str, Replacement] = {}
    reasons: dict[str, str] = {}
    with isolation.leaving_no_trace(model):
        candidates = find_candidates(model, example_args, example_kwargs)
        for name, candidate in candidates.items():
            if any(_is_inside(name, outer) for outer in plans):
                continue
            layer = model.get_submodule(name)
            try:
                earlier = getattr(layer, "_hcapsnet_plan", None)
                plan = _plan_for(layer, candidate.calls, candidate.convolves, earlier)
            except Refusal as refusal:
                if candidate.looks_like_routing:
                    reasons[name] = str(refusal)
            else:
                plans[name], replaced[name] = plan, _replacement(layer, plan, candidate.calls)
        # A module that only holds a routing layer needs no line of its own.
        left = {
            name: reason
            for name, reason in reasons.items()
            if not any(_is_inside(inner, name) for inner in (*plans, *reasons))
        }
        hosts = {}
        for name in list(left):
            layer = model.get_submodule(name)
            found, of_parts = _plans_for_parts(name, layer, candidates[name].calls)
            replaced, left = replaced | of_parts.replaced, left | of_parts.left
            if found:
                hosts[name] = getattr(layer, "_hcapsnet_parts", {}) | found
                del left[name]
    for name, module in model.named_modules():
        if isinstance(module, RoutedLayer):
            left = {outer: reason for outer, reason in left.items() if not _is_inside(name, outer)}
            left[name] = "it already runs on the kernels"
    if not replaced and not left:
        raise ValueError(
            f"found no routing in {type(model).__name__}: no module that the example inputs reach "
            "takes both a softmax and the lengths of vectors"
        )
    for name, plan in plans.items():
        wrap(model.get_submodule(name), plan)
    for name, parts in hosts.items():
        host(model.get_submodule(name), parts)
    return Report(replaced, left)


def _plans_for_parts(name: str, layer: nn.Module, calls: list[Call]) -> tuple[dict[Setting, Plan], Report]:
    """Searches the methods and functions of a layer that cannot be replaced whole."""
    plans: dict[Setting, Plan] = {}
    report = Report()
    bare = bare_copy(layer, isolation.copy_of)
    original = type(bare)
    if nn.utils.parametrize.is_parametrized(layer):
        return plans, report
    for at, part in find_parts(bare, calls).items():
        if part.callers.isdisjoint(plans):
            key = f"{name}.{at.path}".lstrip(".")
            try:
                # The part's copy of the layer has lost its hooks.
                if isinstance(part.module, original) and any(map(has_hooks, list(layer.modules())[1:])):
                    raise Refusal("a submodule has a hook, which might no longer be called")
                earlier = getattr(layer, "_hcapsnet_parts", {}).get(at)
                plans[at] = _plan_for(part.module, part.calls + part.other_calls, part.convolves, earlier)
            except Refusal as refusal:
                report.left[key] = str(refusal)
            else:
                report.replaced[key] = _replacement(part.module, plans[at], part.calls)
    return plans, report


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))


def _plan_for(layer: nn.Module, calls: list[Call], convolves: bool, earlier: Plan | None) -> Plan:
    if convolves:
        raise Refusal("it also convolves or takes windows, so it cannot be replaced whole")
    refuse_unless_replaceable(layer, calls)
    bare = bare_copy(layer, isolation.copy_of)
    parameters = inspect.signature(bare.forward).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    defaults = {name: value for name, value in defaults.items() if is_plain(value)}
    default_kinds = {name: kind_of(value) for name, value in defaults.items()}
    cases: list[Case] = []
    for call in calls:
        for training in (layer.training, not layer.training):
            bare.train(training)
            if all(case.objection(bare, defaults | call.arguments) for case in cases):
                case = _case_for(bare, call, training, cases[-1] if cases else None)
                cases.append(replace(case, arguments=default_kinds | case.arguments))
                # Copies were checked, and the layer itself may hold something that copying changes.
                if training == layer.training and cases[-1].objection(bare, defaults | call.arguments):
                    raise Refusal("it holds a value that changes when it is copied")
    if earlier:
        cases += [case for case in earlier.cases if case not in cases]
    longest = max(calls, key=lambda call: call.positional)
    names = max(Call.names_of(bare), tuple(longest.arguments)[: longest.positional], key=len)
    return Plan(names, defaults, Reach(bare).fingerprint(), tuple(cases))


def _case_for(layer: nn.Module, call: Call, training: bool, last: Case | None) -> Case:
    try:
        with isolation.float64_by_default():
            probe, case = _first_match(layer, call, training, last.rule if last else None)
        check_in_own_dtypes(layer, call, probe, case.rule)
    except Refusal as refusal:
        raise Refusal(f"{_MODES[training]}, {refusal}" if last else str(refusal)) from refusal
    return case


def _first_match(layer: nn.Module, call: Call, training: bool, hint: Rule | None) -> tuple[Probe, Case]:
    isolation.seed(0)
    reasons = []
    try:
        for probe in probes_of(layer, call, training):
            try:
                return probe, search(probe, hint)
            except (Refusal, Mismatch) as refusal:
                reasons.append(str(refusal))
    except Refusal as refusal:
        reasons.append(str(refusal))
    except Exception as error:  # The layer's own code may reject random numbers in any way.
        reasons.append(f"probing it raised {type(error).__name__}: {error}")
    raise Refusal(reasons[0])


def _replacement(layer: nn.Module, plan: Plan, calls: list[Call]) -> Replacement:
    rule, copy = plan.cases[0].rule, bare_copy(layer, isolation.copy_of).train(layer.training)
    other_calls: dict[str, str] = {}
    for index, case in enumerate(plan.cases):
        if (call := equivalent_call(case.rule)) not in (equivalent_call(rule), *other_calls.values()):
            other_calls[_MODES[case.training] + (f", call {index // 2 + 1}" if index > 1 else "")] = call
    before = sum(seconds_per_step(copy, call, rule.capsules.name) for call in calls)
    wrap(copy, plan)
    after = sum(seconds_per_step(copy, call, rule.capsules.name) for call in calls)
    description = description_of(rule, rule.sizes_for(calls[0].arguments))
    return Replacement(description, equivalent_call(rule), other_calls, before, after)
