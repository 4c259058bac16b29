"""What `accelerate` tells its user."""

from dataclasses import dataclass, field
from typing import Any

import torch

from hcapsnet_ext.accelerate.activations import Squash
from hcapsnet_ext.accelerate.layouts import BATCH, INPUTS, size_of, spelled
from hcapsnet_ext.accelerate.rule import MASKS, Operand, OwnSquash, Rule

_NAMES = {
    "dynamic": "dynamic routing",
    "kmeans": "k-means routing",
    "attention": "self-attention routing",
    "inverted": "inverted routing",
}
_CLASSES = {
    "dynamic": "RoutingCapsules",
    "kmeans": "KMeansCapsules",
    "attention": "AttentionCapsules",
    "inverted": "InvertedCapsules",
}


@dataclass(frozen=True)
class Replacement:
    """What one layer was found to be.

    Args:
        description: The routing, its sizes, and the layouts of the layer's arguments and results.
        call: The equivalent `from_weight` call, in which ``layer`` is the replaced layer.
        other_calls: Further calls, if the layer routes differently at times. Each key says when, such as
            "in evaluation".
        seconds_before: The time of the layer's own forward and backward pass on the example.
        seconds_after: That time on the kernels.
    """

    description: str
    call: str
    other_calls: dict[str, str]
    seconds_before: float
    seconds_after: float

    def __str__(self) -> str:
        before, after = 1000 * self.seconds_before, 1000 * self.seconds_after
        lines = [
            self.description,
            f"forward and backward: {before:.2f} ms before, {after:.2f} ms after ({before / after:.1f}x)",
            self.call,
            *(f"{when}: {call}" for when, call in self.other_calls.items()),
        ]
        return "\n    ".join(lines)


@dataclass(frozen=True)
class Report:
    """The result of `accelerate`. Printing it gives a few lines for each layer.

    Args:
        replaced: A `Replacement` for each submodule's name. The model itself has the name "", and a
            method or a function has its own name after its module's.
        left: The reason, for each submodule that looks like routing but was not replaced.
    """

    replaced: dict[str, Replacement] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"replaced {name or 'the model'}: {found}" for name, found in self.replaced.items()]
        return "\n".join(lines + [f"left {name or 'the model'}: {why}" for name, why in self.left.items()])


def description_of(rule: Rule, sizes: dict[str, int]) -> str:
    counts = {"I": size_of(INPUTS, sizes), **{each.upper(): sizes[each] for each in "dje" if each in sizes}}
    given = [
        f"{_spoken(role)} {_source(operand)} [{spelled(operand.layout)}]"
        for role, operand in rule.operands.items()
        if not _is_imported(role, operand) and role != "weight"
    ]
    results = [f"{_spoken(name)} [{spelled(layout)}]" for name, layout, _ in rule.results]
    shown = ", ".join(f"{letter}={count}" for letter, count in counts.items())
    return f"{_NAMES[rule.routing]} ({shown}) from {', '.join(given)} to {', '.join(results)}"


def _spoken(name: str) -> str:
    return "capsules" if name in ("u", "v") else name.replace("_", " ")


def _source(operand: Operand) -> str:
    if operand.origin == "attribute":
        return "layer" + "".join(
            f"[{part}]" if part.isdigit() else f".{part}" for part in operand.name.split(".")
        )
    return "torch.randn" if operand.origin == "randn" else "~" * operand.is_inverted + operand.name


def _is_imported(role: str, operand: Operand) -> bool:
    """Whether `from_weight` takes the tensor."""
    is_per_sample = any(letter in BATCH for letter in "".join(operand.layout))
    return operand.origin == "attribute" and role not in (*MASKS, "last_bias", "start") and not is_per_sample


def _shown(value: Any) -> str:
    if isinstance(value, OwnSquash):
        function = f"{value.function.module or 'layer'}.{value.function.path}".removeprefix("__main__.")
        return f"lambda s: {function}(s, {value.arguments[0]})" if value.arguments else function
    if isinstance(value, str):
        return f'"{value}"'
    return "torch.sigmoid" if value is torch.sigmoid else repr(value)


def equivalent_call(rule: Rule) -> str:
    options = {name: _shown(value) for name, value in rule.options.items()}
    if isinstance(rule.options.get("activation"), Squash | OwnSquash):
        del options["eps"]
    if "last_bias" in rule.operands:
        options["activation"] = "None"
    if any(result.quantity == "coupling" for result in rule.results):
        options["return_coupling"] = "True"
    iterations = [options.pop("iterations")] if "iterations" in options else []
    weight, keywords = rule.operands.get("weight"), [f"{name}={value}" for name, value in options.items()]
    if weight is None:
        others = [
            f"{role}=..." for role in rule.operands if role in ("bias", "logits", "input_mask", "output_mask")
        ]
        call = f"route_votes({', '.join(['votes', *iterations, *others, *keywords])})"
    else:
        layout = spelled(weight.layout)
        parts = [_source(weight), f'"{layout}"', *iterations, *_hidden_sizes(rule, layout), *_imported(rule)]
        call = f"{_CLASSES[rule.routing]}.from_weight({', '.join(parts + keywords)})"
    return f"{call}, then add the last bias and squash" if "last_bias" in rule.operands else call


def _hidden_sizes(rule: Rule, layout: str) -> list[str]:
    """The sizes that the weight does not show as axes of their own."""
    sizes = {"I": size_of(INPUTS, rule.sizes), **{letter.upper(): rule.sizes[letter] for letter in "jed"}}
    sizes |= dict.fromkeys("ED", rule.sizes["p"]) if "p" in rule.sizes else {}
    hidden = [letter for group in layout.split("(")[1:] for letter in group.split(")")[0].split()[:-1]]
    return [f"{letter}={sizes[letter]}" for letter in hidden + ["J"] * ("J" not in layout)]


def _imported(rule: Rule) -> list[str]:
    keywords = []
    for role, operand in rule.operands.items():
        if role != "weight" and _is_imported(role, operand):
            axes = {"j": rule.sizes["j"]} | ({"e": rule.sizes["e"]} if role == "bias" else {})
            source, layout = _source(operand), spelled(operand.layout)
            if role == "bias" and not set(axes) <= set("".join(operand.layout)):
                column = "-1, 1" if "J" in layout else "1, -1"
                value = f"{source}.reshape({column}).expand({axes['j']}, {axes['e']})"
            else:
                value = source if layout in ("J E", "I J", "E") else f'({source}, "{layout}")'
            keywords.append(f"{role.removeprefix('coupling_')}={value}")
    return keywords
