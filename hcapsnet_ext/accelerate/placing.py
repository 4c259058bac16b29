"""The search's first step: which tensor plays which part, and in which layout.

When all inputs but one are nearly zero, each output is a positive multiple of that input's vote, whatever the
rule. So the signs of one call's outputs tell the layouts apart before any option is known. Layer
normalisation only centres that vote and scales it.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from hcapsnet_ext.accelerate.isolation import tensors_in
from hcapsnet_ext.accelerate.layouts import (
    BATCH,
    INPUTS,
    Layout,
    Sizes,
    layouts_of,
    rearranged,
    shape_of,
    size_of,
    sizes_in,
)
from hcapsnet_ext.accelerate.probing import Probe
from hcapsnet_ext.accelerate.rule import MASKS, OUR_LAYOUTS, Operand, Result, Rule
from hcapsnet_ext.reference.blocks import stored_votes

_WEIGHT_UNITS = ((INPUTS, "j", "e", "d"), ("j", "e", "d"), (INPUTS, "e", "d"), ("e", "d"))
_POSE_UNITS = ((INPUTS, "j", "p", "q"), ("j", "p", "q"))
_INVERTED_UNITS = {"gain": (("e",),), "shift": (("e",),), "start": ((*BATCH, "j", "e"),)}
_UNITS = {
    "bias": (("j", "e"), ("e",), ("j",)),
    "last_bias": (("j", "e"), ("e",), ("j",)),
    "logits": ((INPUTS, "j"), (BATCH, INPUTS, "j")),
    "coupling_bias": ((INPUTS, "j"),),
    "input_mask": ((*BATCH, *INPUTS),),
    "zeroing_mask": ((*BATCH, *INPUTS),),
    "output_mask": ((*BATCH, "j"),),
}


def result_like(output: Tensor, quantity: str, layout: Layout) -> Result:
    return Result(
        quantity, layout, tuple(sorted(range(output.dim()), key=lambda axis: -output.stride()[axis]))
    )


def placements(probe: Probe) -> Iterator[Rule]:
    """Rules without options, whose only result is v."""
    candidates = {name: tensor for name, tensor in probe.inputs.items() if name not in probe.masks}
    if not candidates:
        return
    name = max(candidates, key=lambda name: candidates[name].numel())
    shapes = [*_with_weight(probe, name), *_with_votes(probe, name)]
    for rule in _with_right_signs(probe, shapes):
        yield from _with_other_tensors(probe, rule)


def _labelled(shape: torch.Size, others: list[str], ordered: bool) -> Iterator[Layout]:
    """Layouts with ``others`` on any axes, the batch on one axis or the leading ones, and I on the rest."""
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    batches = [tuple(axes[:1]), (), *((axis,) for axis in axes), tuple(axes[:2]), tuple(axes[:3])]
    if len(others) == 2 and len(axes) > 4:  # A convolution leaves its positions after the votes' axes.
        batches.insert(0, (axes[0], *axes[4:7]))
    for batch in dict.fromkeys(batches):
        rest = [axis for axis in axes if axis not in batch]
        for places in itertools.permutations(rest[::-1], len(others)):
            groups = dict.fromkeys(rest, "?") | dict(zip(places, others, strict=True))
            groups |= dict(zip(batch, BATCH, strict=False))
            pattern = ",".join(groups.get(axis, "") for axis in range(len(shape)))
            letters = INPUTS[: pattern.count("?")]
            if 0 < pattern.count("?") <= len(INPUTS):
                for order in itertools.permutations(letters) if ordered else [tuple(letters)]:
                    yield tuple(pattern.replace("?", "{}").format(*order).split(","))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _with_results(probe: Probe, operands: dict[str, Operand], sizes: dict[str, int]) -> Iterator[Rule]:
    for output in tensors_in(probe.result):
        for layout in layouts_of(output.shape, (*BATCH, "j", "e"), sizes):
            yield Rule(operands, sizes, results=(result_like(output, "v", layout),))


def _output_sizes(probe: Probe, batch: int) -> list[tuple[int, int]]:
    """The pairs (J, E) that an output has room for, with those that it shows as axes first."""
    outputs = tensors_in(probe.result)
    totals = {output.numel() // batch for output in outputs if output.numel() % batch == 0}
    pairs = [(total // size, size) for total in totals for size in _divisors(total)]
    return sorted(
        pairs, key=lambda pair: (not any(pair[1] in output.shape for output in outputs), pair[0] == 1)
    )


def _with_weight(probe: Probe, name: str) -> Iterator[Rule]:
    shape = probe.inputs[name].shape
    for (weight_name, weight), group in itertools.product(probe.tensors.items(), ("d", "?d", "d?")):
        for layout in _labelled(shape, [group], ordered=True):
            length = next(length for letters, length in zip(layout, shape, strict=True) if "d" in letters)
            merged = [size for size in set(weight.shape) if 1 < size < length and length % size == 0]
            for in_dim in [length] if group == "d" else merged:
                known = sizes_in(shape, layout, {"d": in_dim})
                for outputs, out_dim in _output_sizes(probe, size_of(BATCH, known)):
                    sizes = known | {"j": outputs, "e": out_dim}
                    for weight_layout, all_sizes in _weight_layouts(probe, weight.shape, sizes).items():
                        operands = {
                            "u": Operand("argument", name, layout),
                            "weight": Operand("attribute", weight_name, weight_layout),
                        }
                        yield from _with_results(probe, operands, all_sizes)


def _weight_layouts(probe: Probe, shape: torch.Size, sizes: dict[str, int]) -> dict[Layout, dict[str, int]]:
    found = {each: sizes for units in _WEIGHT_UNITS for each in layouts_of(shape, units, sizes)}
    side = math.isqrt(sizes["d"])
    if probe.normalises and sizes["e"] == sizes["d"] == side**2:
        sizes = sizes | {"p": side, "q": side}
        found |= {each: sizes for units in _POSE_UNITS for each in layouts_of(shape, units, sizes)}
    return found


def _with_votes(probe: Probe, name: str) -> Iterator[Rule]:
    shape = probe.inputs[name].shape
    for layout in _labelled(shape, ["e", "j"], ordered=False):
        sizes = {letter: length for letter, length in zip(layout, shape, strict=True) if letter}
        yield from _with_results(probe, {"votes": Operand("argument", name, layout)}, sizes)


def _with_right_signs(probe: Probe, rules: list[Rule]) -> Iterator[Rule]:
    def probe_key(rule: Rule) -> tuple[Operand, Operand | None, int | None]:
        weight = rule.operands.get("weight")
        return rule.capsules, weight and weight._replace(layout=()), rule.sizes.get("d")

    for (capsules, weight, _), alike in itertools.groupby(rules, probe_key):
        group = list(alike)
        role, sizes = "u" if weight else "votes", group[0].sizes
        chosen = size_of(INPUTS, sizes) * 2 // 3
        ours = 1e-6 * torch.randn(shape_of(OUR_LAYOUTS[role], sizes)).to(probe.inputs[capsules.name])
        ours[:, chosen] *= 1e5
        given = rearranged(ours, OUR_LAYOUTS[role], capsules.layout, sizes).contiguous()
        probe.fill({name: float(bool(weight and name == weight.name)) for name in probe.tensors})
        if probe.normalises:  # The gain and the shift are not told apart yet, so both are one.
            for name in probe.tensors.keys() - {weight and weight.name}:
                probe.tensors[name].data.fill_(1)
        outputs = []
        for fill in (1, 0) if probe.masks else (0,):  # A mask may mark what is kept, or what is left out.
            others = {
                name: torch.full_like(tensor, fill * (name in probe.masks))
                for name, tensor in probe.inputs.items()
            }
            with torch.no_grad():
                outputs += tensors_in(probe.run(probe.call.given(others | {capsules.name: given})))
        # Later steps refill the layer's tensors, so all signs are read first.
        yield from [rule for rule in group if _signs_agree(probe, rule, ours, chosen, outputs)]


@torch.no_grad()
def _signs_agree(probe: Probe, rule: Rule, ours: Tensor, chosen: int, outputs: list[Tensor]) -> bool:
    votes, sizes = ours[:, chosen], rule.sizes
    if weight := rule.operands.get("weight"):
        matrices = rearranged(probe.tensors[weight.name], weight.layout, OUR_LAYOUTS["weight"], sizes)
        votes = stored_votes(votes[:, None], matrices[chosen % len(matrices)][None], matrix_pose="p" in sizes)
        votes = votes[:, 0]
    votes = votes.expand(shape_of(OUR_LAYOUTS["v"], sizes))
    if probe.normalises:
        votes, outputs = votes - votes.mean(-1, keepdim=True), [output - 1 for output in outputs]
    signs = rearranged(votes, OUR_LAYOUTS["v"], rule.results[0].layout, sizes).sign()
    fitting = [output for output in outputs if output.shape == signs.shape]
    return any((output.sign() == signs).double().mean() > 0.95 for output in fitting)


def _parts(probe: Probe, operand: Operand, shape: torch.Size, sizes: Sizes) -> Iterator[tuple[str, Operand]]:
    is_mask = operand.origin == "argument" and operand.name in probe.masks
    for role, choices in (_INVERTED_UNITS if probe.normalises else _UNITS).items():
        if (role in MASKS) == is_mask and (operand.origin != "randn" or role == "logits"):
            for layout in dict.fromkeys(
                each for units in choices for each in layouts_of(shape, units, sizes)
            ):
                for is_inverted in (False, True) if is_mask else (False,):
                    yield role, operand._replace(layout=layout, is_inverted=is_inverted)


def _with_other_tensors(probe: Probe, rule: Rule) -> Iterator[Rule]:
    """Every tensor that the layer uses must play a part."""
    shapes = {Operand("argument", name): tensor.shape for name, tensor in probe.inputs.items()}
    shapes |= {Operand("attribute", name): tensor.shape for name, tensor in probe.tensors.items()}
    shapes |= {Operand("randn", str(index)): draw.shape for index, draw in enumerate(probe.draws)}
    for operand in rule.operands.values():
        del shapes[operand._replace(layout=())]
    choices = [list(_parts(probe, operand, shape, rule.sizes)) for operand, shape in shapes.items()]
    weight = rule.operands.get("weight")
    shares_outputs = weight and "j" not in "".join(weight.layout) and rule.sizes["j"] > 1
    for parts in itertools.product(*choices) if math.prod(map(len, choices)) < 1000 else ():
        others = dict(parts)
        if len(others) == len(parts) and ("logits" in others or not shares_outputs):
            yield replace(rule, operands=rule.operands | others)
