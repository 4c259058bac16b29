"""Check dynamic routing against float64, then time it beside the plain PyTorch forms."""

import argparse
import math
from dataclasses import replace
from functools import partial

from harness import command
from harness.case import COMPILED, OURS, PASSES, Case
from routing_benchmark import baselines
from routing_benchmark.plot import plot_times
from routing_benchmark.shapes import GROUPS, OPTIONS, SHAPES, Shape, select_shapes
from routings import routing_case

BASELINES = ("broadcast", "einsum", "factored", "compiled-einsum", "compiled-factored")
# The baselines of the groups with many shapes, unless --contenders says otherwise.
FEWER_BASELINES = {"awkward": ("einsum",), "random": ("einsum",)}


def make_case(shape: Shape, backend: str = "native", names: tuple[str, ...] = BASELINES) -> Case:
    """Dynamic routing at a shape, beside the baselines with those names."""

    def baseline(name: str) -> partial:
        function = getattr(baselines, name.removeprefix(COMPILED))
        return partial(function, iterations=shape.iterations, detach="detach" in shape.options)

    case = routing_case("dynamic", shape, backend)
    return replace(
        case,
        forms={OURS: case.forms[OURS]} | {name: baseline(name) for name in names},
        yardstick=baseline("einsum"),
        numbers_needed={name: numbers_needed(name, shape) for name in names},
        least_work=least_work(shape),
        budget_share=0.1 if shape.group == "random" else 1,
    )


def numbers_needed(baseline: str, shape: Shape) -> int:
    """A generous guess at a baseline's memory, made only to avoid starting one that cannot fit."""
    if baseline.endswith("factored"):
        return shape.votes // shape.out_dim * shape.in_dim * (2 * shape.iterations + 1)
    broadcast_weight = shape.batch * shape.inputs * math.prod(shape.weight_shape[1:])
    return 6 * shape.votes + (2 * broadcast_weight if baseline == "broadcast" else 0)


def least_work(shape: Shape) -> dict[str, tuple[int, int]]:
    """For each pass, the operations in its matrix products and the numbers it moves without votes."""
    rounds, detach = shape.iterations, "detach" in shape.options
    if "shared" in shape.options:
        # The matrix leaves the sum over inputs; each weighted sum and each agreement is one product.
        product = 2 * shape.batch * shape.outputs * shape.in_dim * (shape.inputs + shape.out_dim)
        products = (2 * rounds if detach else 4 * rounds - 2, 2 * rounds - 1)
    else:
        product = 2 * shape.votes * shape.in_dim
        products = (rounds + 2 if detach else 2 * rounds + 1, rounds)
    operands = math.prod(shape.weight_shape) + shape.batch * shape.inputs * shape.in_dim
    return {
        name: (count * product, reads * operands)
        for name, count, reads in zip(PASSES, products, (3, 1), strict=True)
    }


def make_races(arguments: argparse.Namespace) -> command.Races:
    usual = {} if arguments.contenders else FEWER_BASELINES
    shapes = select_shapes(arguments.shapes, arguments.device.type == "cuda")
    return [[make_case(shape, arguments.backend, usual.get(shape.group, BASELINES))] for shape in shapes]


def main(argv: list[str] | None = None) -> int:
    parser = command.make_parser("routing", __doc__, BASELINES)
    names = ", ".join(shape.name for shape in SHAPES if shape.group != "random")
    parser.epilog = f"Shapes: {names}. On a GPU the default precisions are float32, tf32 and bf16."
    parser.add_argument(
        "--shapes",
        nargs="+",
        default=list(GROUPS),
        help=f"groups ({', '.join(GROUPS)}; default: all), names, or your own "
        f"B,I,D,J,E,R with any of {','.join(OPTIONS)} after it",
    )
    parser.add_argument("--backend", choices=("native", "auto", "reference"), help=f"what {OURS} runs")
    parser.set_defaults(gpu_precisions=["float32", "tf32", "bf16"])
    return command.run(parser, argv, make_races, plot_times)


if __name__ == "__main__":
    raise SystemExit(main())
