"""The options that are worth trying on a layer, given the operations and constants in its code."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from hcapsnet_ext.accelerate.activations import EPS_PLACES, Squash
from hcapsnet_ext.accelerate.finding import COUPLINGS
from hcapsnet_ext.accelerate.operations import LARGEST_EPSILON, Operation
from hcapsnet_ext.accelerate.probing import Probe
from hcapsnet_ext.accelerate.rule import Rule

Options = dict[str, Any]
_MOST_ITERATIONS = 32


def _added(operations: list[Operation]) -> list[float]:
    return sorted(
        {number for each in operations if each.name == "add" for number in each.constants if number > 0}
    )


def _iteration_counts(names: Counter[str]) -> list[int]:
    """A softmax for each iteration, but the first may be skipped, or there may be one for each sample."""
    counted = [names[name] + extra for extra in (0, 1, -1) for name in COUPLINGS if names[name]]
    return [count for count in dict.fromkeys([*counted, 3, 2, 1, 4, 5]) if 0 < count <= _MOST_ITERATIONS]


def _activations(rule: Rule, probe: Probe, names: Counter[str]) -> list[Options]:
    constants = [number for number in _added(probe.operations) if number > LARGEST_EPSILON][:3] or [1.0]
    if names["normalize"] or not _added(probe.operations):
        constants.append(0.0)
    fused: list[Options] = [{} if k == 1 else {"squash_k": k} for k in constants]
    if "last_bias" in rule.operands:
        return fused
    found = [*fused, *(options | {"activation": None} for options in fused)]
    if names["exp"] or names["expm1"]:
        found.append({"activation": "exponential"})
    found += [{"activation": Squash(over, k)} for over in ("J", "", "JE") for k in constants]
    return found + [{"activation": own} for own in probe.own_squashes(rule.sizes)]


def _couplings(rule: Rule, names: Counter[str]) -> list[Options]:
    found: list[Options] = [{}, {"softmax_over": "inputs"}]
    if names["cat"] or names["concat"] or names["pad"] or names["exp"]:
        found += [options | {"leaky": True} for options in found]
    if names["sigmoid"]:
        found.append({"coupling": torch.sigmoid})
    if "input_mask" in rule.operands:
        found += [options | {"mask_after_softmax": True} for options in found]
    return found


def rough_rules(rule: Rule, probe: Probe, mixes_samples: bool) -> Iterator[Rule]:
    """The choices that change the outputs a lot, with the likeliest first."""
    names = Counter(operation.name for operation in probe.operations)
    if probe.normalises:
        pose: Options = {"matrix_pose": True} if "p" in rule.sizes else {}
        for iterations in _iteration_counts(names) if {"u", "gain", "shift"} <= set(rule.operands) else ():
            yield replace(rule, routing="inverted", options={"iterations": iterations, **pose})
        return
    activations = _activations(rule, probe, names)
    if "coupling_bias" in rule.operands:
        if set(rule.operands) == {"u", "weight", "coupling_bias"}:
            yield replace(rule, routing="attention")
        return
    fixed: Options = {"batch_mean": True, "eps": 0} if mixes_samples else {"eps": 0}
    fixed |= {"similarity": "cosine"} if names["cosine_similarity"] else {}
    for iterations in _iteration_counts(names):
        updates: list[Options] = [{}, {"accumulate": False}] if iterations > 2 else [{}]
        for update, activation, coupling in itertools.product(updates, activations, _couplings(rule, names)):
            yield replace(
                rule, options={"iterations": iterations, **coupling, **update, **activation, **fixed}
            )
        if set(rule.operands) == {"u", "weight"} and not mixes_samples:
            for similarity, squash in itertools.product(
                ("dot", "cosine", "tanimoto", "pearson"), (True, False)
            ):
                options = {"iterations": iterations, "similarity": similarity, "squash": squash}
                yield replace(rule, routing="kmeans", options=options)


def with_epsilons(rule: Rule, operations: list[Operation]) -> Iterator[Rule]:
    """The rule with each of the layer's epsilons in each place, and the forms that stay fused first."""
    if rule.routing != "dynamic":
        yield rule
        return
    epsilons = [number for number in _added(operations) if number <= LARGEST_EPSILON]
    activation = rule.options.get("activation", "squash")
    others = {name: value for name, value in rule.options.items() if name != "squash_k"}
    if isinstance(activation, Squash):
        places = EPS_PLACES
    else:
        yield from (replace(rule, options=rule.options | {"eps": eps}) for eps in (*epsilons, 0))
        if activation != "squash" or "last_bias" in rule.operands:
            return
        activation, places = Squash(k=rule.options.get("squash_k", 1.0)), EPS_PLACES[1:]
    for place, eps in itertools.product(places, epsilons):
        yield replace(rule, options=others | {"activation": replace(activation, eps=eps, eps_at=place)})
    if activation.over != "E":
        yield rule


def with_detaching(rule: Rule) -> Iterator[Rule]:
    """The choices that change only the gradients."""
    yield rule
    if rule.routing == "dynamic" and rule.options["iterations"] > 1:
        yield from (
            replace(rule, options=rule.options | {"detach": detach}) for detach in (True, "agreement")
        )
