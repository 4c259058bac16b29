"""Time fused convolutional EM routing beside plain PyTorch, eager and compiled."""

import argparse
from functools import partial
from typing import Any

from em_benchmark.baselines import FORMS, on_windows
from em_benchmark.shapes import KERNEL, SHAPES, Shape, make_inputs, parse_shape
from harness import command
from harness.case import COMPILED, OURS, TRAINING, Case, Form
from routings import library

BASELINES = (*FORMS, *(COMPILED + name for name in FORMS))


def make_case(name: str, shape: Shape, baselines: tuple[str, ...] = BASELINES) -> Case:
    options: dict[str, Any] = {"stride": shape.stride, "iterations": shape.iterations}
    ours = partial(library, "conv_em_routing", kernel_size=KERNEL, variant="hahn", **options)
    forms: dict[str, Form] = {OURS: partial(ours, backend="native")}
    forms |= {each: partial(on_windows, FORMS[each.removeprefix(COMPILED)], **options) for each in baselines}
    return Case(
        name,
        "EM routing",
        shape.describe(),
        shape.batch,
        shape.votes,
        partial(make_inputs, shape),
        forms,
        partial(ours, backend="reference"),
        numbers_needed=dict.fromkeys(baselines, shape.votes * (2 * shape.iterations + 4)),
    )


def make_races(arguments: argparse.Namespace) -> command.Races:
    return [[make_case(name, parse_shape(name), arguments.baselines)] for name in arguments.shapes]


def main(argv: list[str] | None = None) -> int:
    parser = command.make_parser("em", __doc__, BASELINES)
    add = parser.add_argument
    add("--shapes", nargs="+", default=list(SHAPES), help=f"{', '.join(SHAPES)}, or B,H,T,stride,J,R")
    add("--baselines", nargs="*", choices=BASELINES, default=BASELINES, help=f"time only these beside {OURS}")
    parser.set_defaults(passes=[TRAINING])
    return command.run(parser, argv, make_races)


if __name__ == "__main__":
    raise SystemExit(main())
