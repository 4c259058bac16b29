"""Searches for the rule that a layer computes: layouts, then options, then the full check."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from hcapsnet_ext.accelerate import options
from hcapsnet_ext.accelerate.checking import Mismatch, Trial, checked_case
from hcapsnet_ext.accelerate.differences import TOLERANCE, largest_difference, relative_difference
from hcapsnet_ext.accelerate.isolation import seed, tensors_in
from hcapsnet_ext.accelerate.layouts import BATCH, INPUTS, layouts_of, rearranged, size_of
from hcapsnet_ext.accelerate.placing import placements, result_like
from hcapsnet_ext.accelerate.probing import Probe, Refusal
from hcapsnet_ext.accelerate.rule import OUR_LAYOUTS, Result, Rule
from hcapsnet_ext.accelerate.wrapping import Case
from hcapsnet_ext.runtime.backend import unsupported_size

_ROUGHLY = 3e-3  # what a missing epsilon can change
_MOST_CHECKS = 24


def search(probe: Probe, hint: Rule | None = None) -> Case:
    """The first rule that passes the full check. ``hint`` is tried first."""
    if hint is not None and _uses_same_tensors(probe, hint):
        with contextlib.suppress(Mismatch):
            return checked_case(probe, replace(hint, sizes=hint.sizes_for(probe.call.arguments)))
    reason, too_large = "", ""
    misses: list[str] = []
    for placement in placements(probe):
        sizes = placement.sizes
        if limit := unsupported_size(size_of(INPUTS, sizes), sizes["j"], sizes.get("d", 1), sizes["e"]):
            too_large = limit
            continue
        reason = "it sums votes, but no known combination of routing options gives its outputs"
        for rule in _agreeing_on_one_call(probe, placement, misses):
            try:
                return checked_case(probe, rule)
            except Mismatch as mismatch:
                misses.insert(0, str(mismatch))
        if len(misses) > _MOST_CHECKS:
            break
    if misses:
        raise Refusal(f"it is close to a known routing, but {misses[0]}")
    raise Refusal(reason or too_large or "its outputs do not look like weighted sums of votes")


def _uses_same_tensors(probe: Probe, rule: Rule) -> bool:
    used = {("argument", name) for name in probe.inputs} | {("attribute", name) for name in probe.tensors}
    used |= {("randn", str(index)) for index in range(len(probe.draws))}
    return used == {operand[:2] for operand in rule.operands.values()}


def _agreeing_on_one_call(probe: Probe, placement: Rule, misses: list[str]) -> Iterator[Rule]:
    trial = Trial(probe, placement, placement.sizes)
    outputs = trial.old(gradients=False).outputs
    seed(0)
    with torch.no_grad():
        tensors = placement.tensors(probe.layer, trial.call.arguments, placement.sizes)
        tensors = {
            role: tensor.clone(memory_format=torch.contiguous_format) for role, tensor in tensors.items()
        }

    def distance(rule: Rule) -> float:
        found = rule.route(probe.layer, tensors)["v"]
        return min(_distance(rule, placement.results[0], found, output) for output in outputs)

    for rough in options.rough_rules(placement, probe, _mixes_samples(trial, placement, outputs)):
        if distance(rough) > _ROUGHLY:
            continue
        for rule in options.with_epsilons(rough, probe.operations):
            if (gap := distance(rule)) > TOLERANCE:
                misses.append(f"the output differs by {gap:.1e}")
                continue
            complete = _with_all_results(probe, rule, tensors, outputs)
            if complete is None:
                misses.append("it also returns something other than capsules, their lengths and couplings")
                break
            old = trial.old()
            gaps = [
                (largest_difference(old, trial.new(each)), each) for each in options.with_detaching(complete)
            ]
            yield from (each for gap, each in gaps if gap.size <= TOLERANCE)
            misses.append(str(min(gap for gap, _ in gaps)))
        if len(misses) > _MOST_CHECKS:
            return


def _distance(rule: Rule, result: Result, ours: Tensor, output: Tensor) -> float:
    ours = rearranged(ours, OUR_LAYOUTS[result.quantity], result.layout, rule.sizes)
    return relative_difference(output, ours) if output.shape == ours.shape else math.inf


@torch.no_grad()
def _mixes_samples(trial: Trial, rule: Rule, outputs: list[Tensor]) -> bool:
    """Whether the first sample's result depends on the other samples."""
    if size_of(BATCH, rule.sizes) == 1:
        return False
    name, layout, result = rule.capsules.name, rule.capsules.layout, rule.results[0]
    axis = next(axis for axis, group in enumerate(layout) if group == BATCH[0])
    changed = trial.call.arguments[name].clone()
    changed.narrow(axis, 1, changed.shape[axis] - 1).mul_(2)
    others = tensors_in(trial.probe.run(trial.call.given({name: changed})))
    for pair in zip(outputs, others, strict=True):
        if result.layout in layouts_of(pair[0].shape, (*BATCH, "j", "e"), rule.sizes):
            before, after = (
                rearranged(each, result.layout, OUR_LAYOUTS["v"], rule.sizes)[0] for each in pair
            )
            return relative_difference(before, after) > 1e-12
    return False


def _with_all_results(
    probe: Probe, rule: Rule, tensors: dict[str, Tensor], outputs: list[Tensor]
) -> Rule | None:
    units = {"v": (*BATCH, "j", "e"), "lengths": (*BATCH, "j"), "coupling": (*BATCH, *INPUTS, "j")}
    quantities = replace(rule, results=tuple(Result(quantity, (), ()) for quantity in units)).route(
        probe.layer, tensors
    )
    results = []
    for output in outputs:
        possible = [
            result_like(output, quantity, layout)
            for quantity in units
            for layout in layouts_of(output.shape, units[quantity], rule.sizes)
        ]
        agreeing = [
            each for each in possible if _distance(rule, each, quantities[each.quantity], output) <= TOLERANCE
        ]
        if not agreeing:
            return None
        results.append(agreeing[0])
    container = None if isinstance(probe.result, Tensor) else type(probe.result)
    return replace(rule, results=tuple(results), container=container)
