"""The full check of a rule against a layer, which also finds the sizes for which the rule holds."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from hcapsnet_ext.accelerate.activations import Squash
from hcapsnet_ext.accelerate.differences import TOLERANCE, Outcome, largest_difference, outcome_of
from hcapsnet_ext.accelerate.finding import Call
from hcapsnet_ext.accelerate.isolation import cloned, tensors_in
from hcapsnet_ext.accelerate.layouts import BATCH, INPUTS, Sizes, rearranged, shape_of, size_of
from hcapsnet_ext.accelerate.operations import (
    ARITHMETIC,
    InFloat64,
    OnMeta,
    Operation,
    Recorder,
    WithoutEpsilons,
    computations,
)
from hcapsnet_ext.accelerate.probing import Probe, Refusal
from hcapsnet_ext.accelerate.rule import MASKS, OUR_LAYOUTS, Rule
from hcapsnet_ext.accelerate.wrapping import Case, kind_of

_LARGE_SIZE = 1_000_003
_LARGE_SIZE_OF_A_LIST = 1_031  # for a layer that stacks a copy of its weight for each sample, which is slow
_TINY_SCALES = (1e-6, 1e-9)
_ROUNDING = 1e-8  # of float64, after several iterations have amplified it


class Mismatch(Exception):
    """How a rule differs from a layer."""


class CannotRun(Mismatch):
    """The layer itself fails on a call."""


class Trial:
    """One random call. Each number of a vote has the deviation ``scale``."""

    def __init__(
        self, probe: Probe, rule: Rule, sizes: Sizes, scale: float | None = 1.0, odd_masks: bool = False
    ) -> None:
        self.probe, self.scale, self._rule = probe, scale, rule
        self.where = "with its own weights" if scale is None else f"with votes of size {scale:.1g}"
        self.where += f" and a batch of {size_of(BATCH, sizes)}"
        generator, given = torch.Generator().manual_seed(sum(sizes.values()) + int(100 * (scale or 0))), {}
        for role, (origin, name, layout, is_inverted) in rule.operands.items():
            if origin == "argument" and scale is not None:
                example = probe.inputs[name]
                if role in MASKS:
                    mask = _random_mask(shape_of(OUR_LAYOUTS[role], sizes), generator, is_inverted, odd_masks)
                    value = rearranged(mask, OUR_LAYOUTS[role], layout, sizes)
                else:
                    value = torch.randn(shape_of(layout, sizes), generator=generator) * self._deviation(role)
                given[name] = value.to(example).contiguous()
        self.call = probe.call.given(given)

    def _deviation(self, role: str) -> float:
        scale = self.scale or 0.0
        if role == "u":
            return math.sqrt(scale / self._rule.sizes["d"])
        return math.sqrt(scale) if role == "weight" else scale if role == "votes" else min(scale, 1.0)

    def _outcome(self, run: Callable[[Call], Any], gradients: bool) -> Outcome:
        probe, operands = self.probe, self._rule.operands
        scales = {operand.name: self._deviation(role) for role, operand in operands.items()}
        probe.fill(None if self.scale is None else scales)
        call, leaves = Call(cloned(self.call.arguments), self.call.positional), {}
        if gradients:
            inputs = {name: call.arguments[name] for name in probe.inputs if name not in probe.masks}
            leaves = {f"`{name}`": tensor for name, tensor in probe.tensors.items()}
            leaves |= {f"the argument `{name}`": tensor.requires_grad_() for name, tensor in inputs.items()}
        return outcome_of(lambda: run(call), leaves)

    def old(self, gradients: bool = True) -> Outcome:
        try:
            return self._outcome(self.probe.run, gradients)
        except Refusal:
            raise
        except Exception as error:
            raise CannotRun(f"the layer raises {type(error).__name__} {self.where}: {error}") from error

    def new(self, rule: Rule, gradients: bool = True) -> Outcome:
        return self._outcome(lambda call: rule(self.probe.layer, call.arguments), gradients)

    def check(self, rule: Rule, gradients: bool = True, tolerance: float = TOLERANCE) -> bool:
        """Raise unless they agree. Returns False if the layer's own results are not finite."""
        old = self.old(gradients)
        if not old.is_finite():
            return False
        difference = largest_difference(old, self.new(rule, gradients))
        if difference.size > tolerance:
            raise Mismatch(f"{difference} {self.where}")
        return True


def _random_mask(shape: tuple[int, ...], generator: torch.Generator, is_inverted: bool, odd: bool) -> Tensor:
    kept = torch.rand(shape, generator=generator) < 0.7
    samples = torch.arange(len(kept))
    kept[samples, (samples + 1) % shape[1]] = False
    kept[samples, samples % shape[1]] = True
    if not odd:
        return kept ^ is_inverted
    kept[-1] = False
    return (kept ^ is_inverted) * (0.5 + 3 * torch.rand(shape, generator=generator))


def checked_case(probe: Probe, rule: Rule) -> Case:
    """Check a rule, and return the calls for which it is known to hold. Raises `Mismatch` if it is wrong."""
    sizes, inputs = rule.sizes, size_of(INPUTS, rule.sizes)
    # The size of vote at which the first iteration's sums have length 1, where the squash bends.
    shared_by = inputs if rule.options.get("softmax_over") == "inputs" else sizes["j"]
    bend = shared_by / math.sqrt(inputs * sizes["e"])
    Trial(probe, rule, sizes, None).check(rule)
    finite = [Trial(probe, rule, sizes, scale).check(rule) for scale in (0.02 * bend, bend, 30.0)]
    # Inverted routing has no option for its epsilon, so the layer's must be the very same.
    with contextlib.nullcontext() if rule.routing == "inverted" else WithoutEpsilons():
        exact = _without_epsilons(rule)
        finite += [Trial(probe, rule, sizes, scale).check(exact, tolerance=_ROUNDING) for scale in (1.0, 4.0)]
    if sum(finite) < 3:
        raise Mismatch("the layer's own results are not finite with random weights")
    Trial(probe, rule, sizes, 2.0).check(rule, gradients=False)
    if rule.routing == "dynamic" and "similarity" in rule.options:
        # A cosine's least length acts only on tiny vectors, and sooner on a squashed output than on its sum.
        for scale in _TINY_SCALES:
            Trial(probe, rule, sizes, scale).check(rule, gradients=False)

    example, smallest = rule.sizes_for(probe.full_call.arguments), {}
    for letter in _open_letters(rule):
        try:
            Trial(probe, rule, sizes | {letter: sizes[letter] + 1}, 2.0).check(rule)
        except CannotRun:
            continue
        if _runs_alike_at_all_sizes(probe, rule, letter, example[letter]):
            rule, smallest[letter] = _down_to_one(probe, rule, letter)
    fixed = {letter: size for letter, size in example.items() if letter not in smallest}
    if sizes | fixed != sizes:
        Trial(probe, rule, sizes | fixed, 2.0).check(rule)
    rule = replace(rule, sizes=sizes | fixed)
    kinds = {name: kind_of(value) for name, value in probe.full_call.arguments.items()}
    case = Case(rule, probe.layer.training, kinds, probe.settings, smallest, needs_plain_masks=False)
    if objection := case.objection(probe.layer, probe.full_call.arguments):
        raise Mismatch(objection)
    return replace(case, needs_plain_masks=_needs_plain_masks(probe, rule, sizes))


@torch.no_grad()
def check_in_own_dtypes(layer: nn.Module, call: Call, probe: Probe, rule: Rule) -> None:
    """Refuse a layer for what its float64 copy hides, such as an epsilon from `torch.finfo`."""
    call = probe.shrink(call) if probe.shrink else call
    try:
        with Recorder() as recorder:
            old = tensors_in(call.run(layer.forward))
        new = tensors_in(rule(layer, call.arguments))
    except Exception as error:
        raise Refusal(f"it converts dtypes in a way that the kernels do not: {error}") from error
    narrow, wide = ([each for each in run.operations if each.name in ARITHMETIC] for run in (recorder, probe))
    if narrow != wide:
        raise Refusal("its arithmetic depends on the dtype, so it cannot be checked in float64")
    is_cast = torch.is_autocast_enabled(old[0].device.type)
    if not is_cast and [each.dtype for each in old] != [each.dtype for each in new]:
        raise Refusal("it converts its result to another dtype")


def _without_epsilons(rule: Rule) -> Rule:
    options = dict(rule.options)
    if "eps" in options:
        options["eps"] = 0
    if isinstance(options.get("activation"), Squash):
        options["activation"] = replace(options["activation"], eps=0.0, eps_at="root")
    return replace(rule, options=options)


def _open_letters(rule: Rule) -> list[str]:
    """The letters whose sizes none of the layer's own tensors fixes."""
    stored = "".join("".join(each.layout) for each in rule.operands.values() if each.origin == "attribute")
    return [letter for letter in BATCH + INPUTS if letter in rule.sizes and letter not in stored]


def _down_to_one(probe: Probe, rule: Rule, letter: str) -> tuple[Rule, int]:
    """A bare `squeeze()` makes many layers behave differently at size one."""
    trial = Trial(probe, rule, rule.sizes | {letter: 1}, 2.0)
    may_squeeze = all(size_of(group, rule.sizes) > 1 for result in rule.results for group in result.layout)
    for variant in (rule, replace(rule, squeezes=True)) if may_squeeze and letter == BATCH[0] else (rule,):
        try:
            if trial.check(variant):
                return variant, 1
        except Mismatch:
            continue
    return rule, 2


def _runs_alike_at_all_sizes(probe: Probe, rule: Rule, letter: str, example: int) -> bool:
    """Whether the layer computes in the same way at sizes that are too large to probe with numbers."""
    small = rule.sizes[letter] + 1
    try:
        runs = {size: _run_on_shapes(probe, rule, letter, size) for size in (small, small + 1)}
        makes_lists = runs[small + 1].operand_count > runs[small].operand_count
        for size in {64, max(example, 2), _LARGE_SIZE_OF_A_LIST if makes_lists else _LARGE_SIZE} - set(runs):
            runs[size] = _run_on_shapes(probe, rule, letter, size)
    except Exception:
        return False
    steps = {size: computations(run.operations) for size, run in runs.items()}
    if any(
        run.unsafe != runs[small].unsafe or len(steps[size]) != len(steps[small])
        for size, run in runs.items()
    ):
        return False
    return all(
        _is_scaled(first, second, step, small, size)
        for size in steps
        for first, second, step in zip(steps[small], steps[small + 1], steps[size], strict=True)
    )


def _run_on_shapes(probe: Probe, rule: Rule, letter: str, size: int) -> Recorder:
    sizes = rule.sizes | {letter: size}
    given = {
        name: probe.inputs[name].new_empty(shape_of(layout, sizes), device="meta")
        for origin, name, layout, _ in rule.operands.values()
        if origin == "argument"
    }
    with OnMeta(), InFloat64(), Recorder(limit=2 * len(probe.operations)) as recorder:
        outputs = tensors_in(probe.call.given(given).run(probe.layer.forward))
    if [output.shape for output in outputs] != [shape_of(each.layout, sizes) for each in rule.results]:
        raise Mismatch("the outputs have other shapes")
    return recorder


def _is_scaled(first: Operation, second: Operation, step: Operation, small: int, size: int) -> bool:
    """Whether ``step`` is at ``size`` what the other two are at the sizes ``small`` and ``small + 1``."""
    # A slice such as [:, :100] stops growing with the size.
    shape = tuple(a + (b - a) * (size - small) for a, b in zip(first.shape, second.shape, strict=False))
    # A mean may be written as a sum that is divided by the size.
    constants = zip(first.constants, step.constants, strict=False)
    return (step.name, step.shape, len(step.constants)) == (first.name, shape, len(first.constants)) and all(
        a == b or (a, b) in ((small, size), (1 / small, 1 / size)) for a, b in constants
    )


def _needs_plain_masks(probe: Probe, rule: Rule, sizes: Sizes) -> bool:
    if not any(role in MASKS for role in rule.operands):
        return False
    try:
        return not Trial(probe, rule, sizes, 2.0, odd_masks=True).check(rule)
    except Mismatch:
        return True
