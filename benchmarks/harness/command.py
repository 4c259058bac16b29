"""The flags that all scripts share, and the run from those flags to the saved report."""

import argparse
import itertools
import json
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from harness import machine, profiling, tables
from harness.case import OTHER, OURS, PASSES, Case, make_step
from harness.measure import Row, measure
from harness.runner import Runner, Worker
from hcapsnet_ext import routing_path

Races = list[list[Case]]  # The cases of each inner list take turns with each other.


def make_parser(script: str, description: str | None, baselines: Sequence[str]) -> argparse.ArgumentParser:
    """The shared flags. A script adds its own, and may change a default with `set_defaults`."""
    parser = argparse.ArgumentParser(prog=f"benchmarks/{script}.py", description=description)
    add, device = parser.add_argument, "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", type=torch.device, default=device, help="default: a GPU if there is one")
    add("--contenders", nargs="+", choices=[OURS, *baselines], help="time only these")
    add("--passes", nargs="+", choices=PASSES, default=list(PASSES), help="default: %(default)s")
    add("--precisions", nargs="+", choices=machine.DTYPES, help="default: float32")
    add("--budget", type=float, help="seconds for each timing, which still takes at least 3 samples")
    add("--against", type=Path, metavar="PATH", help="also time the library in this built checkout")
    add("--threads", type=int, default=torch.get_num_threads(), help="CPU threads (default: %(default)s)")
    add(
        "--memory-gb",
        type=float,
        help="skip baselines that may need more (default: free GPU memory, or half the RAM)",
    )
    add("--profile", action="store_true", help="also give the time in each native kernel")
    add(
        "--out",
        type=Path,
        default=Path("runs/benchmark"),
        help="folder for the results (default: %(default)s)",
    )
    parser.set_defaults(backend="native", cpu_budget=1.0, gpu_precisions=["float32"])
    return parser


def run(
    parser: argparse.ArgumentParser,
    argv: list[str] | None,
    make_races: Callable[[argparse.Namespace], Races],
    conclude: Callable[[list[Row], argparse.Namespace], list[str]] = lambda rows, arguments: [],
) -> int:
    """Measure a script's cases, then print and save the report.

    Args:
        make_races: gives the cases for the parsed arguments, or raises ValueError.
        conclude: gives the report's last paragraphs, from all rows and the arguments.

    Returns:
        The exit status, which is 1 if any of our results was wrong.
    """
    argv = sys.argv[1:] if argv is None else argv
    arguments, rows = parser.parse_args(argv), list[Row]()
    device, out = arguments.device, arguments.out / Path(parser.prog).stem
    # Both sides get a worker, since in this process the baselines' allocations change what malloc does.
    checkouts = {OURS: None, OTHER: arguments.against} if arguments.against else {}
    with ExitStack() as stack:
        try:
            _check_and_complete(arguments)
            races = make_races(arguments)
            workers = {
                name: stack.enter_context(Worker(checkout, device, arguments.backend))
                for name, checkout in checkouts.items()
            }
            about = {
                "command": shlex.join(["python", parser.prog, *argv]),
                **machine.describe(device),
                "routing path": arguments.path,
                **{name: worker.library.result() for name, worker in workers.items()},
            }
            arguments.out.mkdir(parents=True, exist_ok=True)
        except (ValueError, RuntimeError, OSError) as error:
            parser.error(str(error))
        for precision, cases in itertools.product(arguments.precisions, races):
            print(f"Measuring {cases[0].group}, {cases[0].name}, {precision}", file=sys.stderr)
            with machine.running_at(precision, device):
                rows += measure(cases, precision, arguments, workers)
            _save(about, rows, [], out)  # An interrupted run keeps what it has.
    # Last, because a GPU's profiler can stay attached, and then slows every later launch.
    for row in (row for row in rows if arguments.profile and row.seconds(OURS)):
        with machine.running_at(row.precision, device):
            inputs = Runner(device, row.precision).inputs(row.case)
            row.kernel_seconds = profiling.kernel_seconds(
                make_step(row.case.forms[OURS], inputs, row.pass_name), device
            )
    print(f"{_save(about, rows, conclude(rows, arguments), out)}\nResults are in {arguments.out}")
    return int(any("wrong" in row.contenders.get(OURS, {}) for row in rows))


def _check_and_complete(arguments: argparse.Namespace) -> None:
    """Raise for flags that cannot work, and fill in the defaults that depend on the device."""
    device, on_gpu = arguments.device, arguments.device.type == "cuda"
    if device.type != "cpu" and not (on_gpu and (device.index or 0) < torch.cuda.device_count()):
        raise ValueError(f"--device must be cpu or a CUDA device of this machine, not {device}")
    defaults = {
        "precisions": arguments.gpu_precisions if on_gpu else ["float32"],
        "budget": 0.1 if on_gpu else arguments.cpu_budget,
        "memory_gb": machine.usable_bytes(device) / 1e9,
    }
    vars(arguments).update({key: value for key, value in defaults.items() if vars(arguments)[key] is None})
    if "tf32" in arguments.precisions and not on_gpu:
        raise ValueError("tf32 needs a GPU")
    if not arguments.budget > 0 or arguments.threads < 1:
        raise ValueError("--budget and --threads must be positive")
    arguments.path = routing_path(device, arguments.backend)
    if arguments.profile and arguments.path == "reference":
        raise ValueError("--profile needs the native kernels")
    if arguments.against and not (arguments.against / "hcapsnet_ext/__init__.py").is_file():
        raise ValueError(f"--against {arguments.against} is not a checkout: it has no hcapsnet_ext/")
    torch.set_num_threads(arguments.threads)


def _save(about: dict[str, str], rows: list[Row], conclusions: list[str], out: Path) -> str:
    """Write the JSON and the Markdown, and return the Markdown."""
    records = [
        vars(row) | {"case": row.case.name, "group": row.case.group, "sizes": row.case.sizes} for row in rows
    ]
    out.with_suffix(".json").write_text(json.dumps({**about, "rows": records}, indent=1), encoding="utf-8")
    heading = "\n".join(f"- {key}: `{value}`" for key, value in about.items())
    text = "\n\n".join([heading, *tables.sections(rows), *conclusions]) + "\n"
    out.with_suffix(".md").write_text(text, encoding="utf-8")
    return text
