"""Time each routing beside its reference over a range of batch sizes, to show any cliff."""

import argparse
import itertools
from dataclasses import replace

from harness import command
from harness.case import OTHER, OURS
from harness.measure import Row, ratio
from harness.tables import ABSENT, by_table, number
from routing_benchmark.shapes import select_shapes
from routings import REFERENCE, ROUTINGS, routing_case

from hcapsnet.formatting import table

# Kernels change their method at small batches and at multiples of a vector's width.
BATCHES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 32, 33]


def make_races(arguments: argparse.Namespace) -> command.Races:
    shape, *others = select_shapes([arguments.shape], arguments.device.type == "cuda")
    if others or shape.options or min(arguments.batches) < 1:
        raise ValueError("--shape must be one shape without options, and --batches must be positive")
    shapes = [replace(shape, name=f"batch {batch}", batch=batch) for batch in sorted(set(arguments.batches))]
    return [[routing_case(name, replace(each, group=name)) for each in shapes] for name in arguments.routings]


def worst_step(rows: list[Row], contender: str) -> str:
    """The most that time grows from one batch size to the next, divided by the growth of the batch."""
    steps = [
        (growth * before.case.batch / after.case.batch, f"{before.case.batch} to {after.case.batch}")
        for before, after in itertools.pairwise(rows)
        if (growth := ratio(after.seconds(contender), before.seconds(contender)))
    ]
    return f"{number(max(steps)[0])} (batch {max(steps)[1]})" if steps else ABSENT


def least_speedup(rows: list[Row], contender: str) -> str:
    """The least that the reference's time is, divided by the contender's."""
    gains = [
        (gain, row.case.name)
        for row in rows
        if (gain := ratio(row.seconds(REFERENCE), row.seconds(contender)))
    ]
    return f"{number(min(gains)[0])} ({min(gains)[1]})" if gains else ABSENT


def summarise(rows: list[Row], arguments: argparse.Namespace) -> list[str]:
    lines = [
        [*title, name, worst_step(chosen, name), least_speedup(chosen, name)]
        for title, chosen in by_table(rows).items()
        for name in ([OURS, OTHER] if arguments.against else [OURS])
    ]
    header = ["Routing", "Precision", "Pass", "Library", "Time's growth / batch's", "Reference / ours"]
    return ["### The worst of each sweep", table(header, lines, text_columns=4)]


def main(argv: list[str] | None = None) -> int:
    parser = command.make_parser("batches", __doc__, [REFERENCE])
    add = parser.add_argument
    add("--routings", nargs="+", choices=ROUTINGS, default=ROUTINGS, help="default: all")
    add("--batches", nargs="+", type=int, default=BATCHES, metavar="B", help="default: %(default)s")
    add("--shape", default="sabour", help="as in routing.py, whose B is ignored. EM routing takes 4×4 poses")
    parser.set_defaults(cpu_budget=0.1)
    return command.run(parser, argv, make_races, summarise)


if __name__ == "__main__":
    raise SystemExit(main())
