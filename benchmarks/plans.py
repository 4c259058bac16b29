"""Time every plan of the CUDA kernels, forward + backward, so that the defaults can be set by the clock."""

import argparse
import itertools

import torch
from harness import machine, tables, timing
from harness.case import OURS, TRAINING, Step, make_step
from routing_benchmark.shapes import select_shapes
from routings import routing_case

from hcapsnet.formatting import table
from hcapsnet_ext import plans


def plan_table(step: Step, device: torch.device, budget: float) -> str:
    """Each plan's time, and how far its results are from those of the default plan, which comes first."""
    expected, seconds, rows = [result.detach().float() for result in step()], [], []
    for name in plans.candidates(step):
        with plans.forced(name):
            difference = max(
                ((a - b).norm() / b.norm()).item() for a, b in zip(step(), expected, strict=True)
            )
            seconds.append(timing.time_call(step, device, budget)["seconds"][1])
        rows.append(
            [name, tables.number(seconds[-1], 1e6), f"{seconds[-1] / seconds[0]:.2f}", f"{difference:.0e}"]
        )
    return table(["Plan", "µs", "/ default", "Difference"], rows) if rows else "Only a GPU has plans."


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["plain", "options"], help="as in routing.py")
    parser.add_argument(
        "--precisions", nargs="+", choices=machine.DTYPES, default=["float32", "tf32", "bf16"]
    )
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--budget", type=float, default=0.03, help="seconds for each timing")
    arguments = parser.parse_args(argv)
    try:
        shapes = select_shapes(arguments.shapes, arguments.device.type == "cuda")
    except ValueError as error:
        parser.error(str(error))
    for shape, precision in itertools.product(shapes, arguments.precisions):
        with machine.running_at(precision, arguments.device):
            case = routing_case("dynamic", shape)
            inputs = case.make_inputs(arguments.device).converted(machine.DTYPES[precision])
            text = plan_table(
                make_step(case.forms[OURS], inputs, TRAINING), arguments.device, arguments.budget
            )
        print(f"### {shape.name}, {precision}\n\n{text}\n", flush=True)


if __name__ == "__main__":
    main()
