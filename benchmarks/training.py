"""Time H-CapsNet's training: this project's loop, with native and reference routing, beside a plain loop.

    python benchmarks/training.py [DATA] [--device cuda] [--json FILE]

Step time, images a second and peak memory are those of the `paper` recipe. Time to accuracy trains the
device's default recipe and tests after each epoch, with the clock stopped. Start-up, which covers compiling
and graph capture, is stated apart. Each measurement has a process of its own.
"""

import argparse
import itertools
import json
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from training_plain import PlainLoop

from hcapsnet.cli import arguments as shared
from hcapsnet.data import DataOptions, load_dataset
from hcapsnet.formatting import table
from hcapsnet.runs.devices import choose_device, describe_device
from hcapsnet.training.config import TrainConfig, configure_new_run
from hcapsnet.training.events import EpochDone, Event, StepDone
from hcapsnet.training.loop import Trainer
from hcapsnet.training.processes import Processes

WARM_UP_STEPS = 3
REPEATS = 5


class Contender(NamedTuple):
    name: str
    backend: str
    settings: dict[str, Any]
    plain: bool = False


def contenders(device: torch.device) -> list[Contender]:
    found = [
        Contender("plain eager loop, reference routing", "reference", {"compile": False}, plain=True),
        Contender("our loop, reference routing", "reference", {"compile": False}),
        Contender("our loop, native routing", "native", {"compile": False}),
    ]
    if device.type == "cuda":
        found += [
            Contender("our loop, reference routing, compiled", "reference", {"compile": True}),
            Contender("our loop, native routing, compiled", "native", {"compile": True}),
            Contender(
                "our loop, native routing, levels overlapped",
                "native",
                {"compile": False, "overlap_levels": True},
            ),
        ]
    return found


class Unavailable(Exception):
    """The trainer fell back on another step than the contender names, and has said why."""


class Session:
    """One contender, ready to train. All get the same initial weights, batches and random numbers."""

    def __init__(self, contender: Contender, arguments: argparse.Namespace, to_accuracy: bool) -> None:
        self.device = choose_device(arguments.device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        dataset = load_dataset(arguments.data, DataOptions(**shared.data_options(arguments)))
        dataset = replace(dataset, val=dataset.test if to_accuracy else None)
        settings = shared.settings(arguments) | contender.settings
        if not to_accuracy:
            settings["epochs"] = sys.maxsize  # the steps must outlast the timings
        recipe = arguments.recipe if to_accuracy else "paper"
        request = TrainConfig(recipe=recipe, settings=settings, backend=contender.backend)
        config = configure_new_run(request, dataset)
        started = self.clock()
        self.trainer = Trainer(config, dataset, Processes(self.device))
        self.trainer.start()
        if contender.plain:
            self.events = self._plain_events(PlainLoop(self.trainer.model, config.recipe))
        else:
            self.events = self.trainer.fit()
            next(self.events)  # the first epoch's start, which compiles and captures
            step, wanted = self.trainer.step, self.trainer.recipe
            if (step.compiled, step.captured) != (
                wanted.compile,
                wanted.cuda_graph and self.device.type == "cuda",
            ):
                raise Unavailable
        self.start_up_seconds = self.clock() - started

    def clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def _plain_events(self, plain: PlainLoop) -> Iterator[Event]:
        """The plain loop's counterpart of `Trainer.fit`."""
        trainer, split, val = self.trainer, self.trainer.dataset.train, self.trainer.val
        per_epoch = trainer.batches.steps
        for epoch in range(trainer.recipe.epochs):
            trainer.model.train()
            started = self.clock()
            for step, (rows, draws) in enumerate(zip(*trainer.batches.plan(epoch), strict=True)):
                rate = trainer.recipe.learning_rate_at(epoch * per_epoch + step, per_epoch)
                plain.step(split.images(rows), split.labels[rows], draws, rate)
                yield StepDone(step + 1)
            record: dict[str, Any] = {"seconds": self.clock() - started}
            if val:
                trainer.refresh_batch_norm(epoch + 1)
                record["val_accuracy"] = trainer.evaluate(val)["accuracy"]
            plain.end_epoch()
            yield EpochDone(record)


def time_steps(contender: Contender, arguments: argparse.Namespace) -> dict[str, Any]:
    session = Session(contender, arguments, to_accuracy=False)
    on_gpu = session.device.type == "cuda"
    count = arguments.steps or (200 if on_gpu else 3)
    steps = (event for event in session.events if isinstance(event, StepDone))
    list(itertools.islice(steps, WARM_UP_STEPS))
    seconds = []
    for _ in range(REPEATS):
        started = session.clock()
        list(itertools.islice(steps, count))
        seconds.append((session.clock() - started) / count)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "routing": session.trainer.model.routing_path(),
        "step_ms": 1000 * statistics.median(seconds),
        "least_ms": 1000 * min(seconds),
        "most_ms": 1000 * max(seconds),
        "images_per_second": session.trainer.recipe.batch_size / statistics.median(seconds),
        "peak_memory_mb": (torch.cuda.max_memory_allocated() if on_gpu else resident) / 1e6,
        "start_up_seconds": session.start_up_seconds,
    }


def time_to_accuracy(contender: Contender, arguments: argparse.Namespace) -> dict[str, Any]:
    session = Session(contender, arguments, to_accuracy=True)
    target = arguments.target or (93.95 if session.device.type == "cuda" else 90.0)
    seconds = []
    for record in (event.record for event in session.events if isinstance(event, EpochDone)):
        seconds.append(record["seconds"])
        *_, finest = record["val_accuracy"].values()
        if 100 * finest >= target:
            break
    return {
        "recipe": session.trainer.config.recipe_name,
        "target": target,
        "reached": 100 * finest >= target,
        "accuracy": 100 * finest,
        "epochs": len(seconds),
        "seconds": sum(seconds),
        "start_up_seconds": session.start_up_seconds,
    }


def as_table(rows: dict[str, dict[str, Any]]) -> str:
    """A line for each loop, with the JSON's keys as headings."""
    lines = [
        [name, *(f"{value:,.2f}" if isinstance(value, float) else str(value) for value in row.values())]
        for name, row in rows.items()
    ]
    return table(["loop", *next(iter(rows.values()), {})], lines)


PARTS = {"step": time_steps, "accuracy": time_to_accuracy}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", nargs="?", default="fashion-mnist", metavar="DATA")
    parser.add_argument("--device")
    parser.add_argument("--only", choices=PARTS, help="one of the two tables")
    parser.add_argument(
        "--rows",
        type=int,
        nargs="+",
        metavar="N",
        help="only these loops, from 1; speed-ups are over the first",
    )
    parser.add_argument("--steps", type=int, help=f"in each of {REPEATS} timings (GPU: 200, CPU: 3)")
    parser.add_argument("--recipe", help="for the time to accuracy (GPU: fast, CPU: efficient)")
    parser.add_argument("--target", type=float, help="fine accuracy in %% (GPU: 93.95, CPU: 90)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    shared.add_settings_argument(parser)
    shared.add_data_arguments(parser)
    arguments = parser.parse_args()

    device = choose_device(arguments.device)
    loops = dict(enumerate(contenders(device), 1))
    if not set(arguments.rows or ()) <= set(loops):
        parser.error("--rows takes " + "; ".join(f"{number}: {loop.name}" for number, loop in loops.items()))
    results: dict[str, Any] = {
        "data": arguments.data,
        "device": describe_device(device),
        "torch": torch.__version__,
    }
    print(", ".join(f"{key}: {value}" for key, value in results.items()))
    for part in [arguments.only] if arguments.only else PARTS:
        rows = results[part] = {}
        for contender in (loops[number] for number in arguments.rows or loops):
            print(f"Measuring {part}: {contender.name}", file=sys.stderr)
            try:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    rows[contender.name] = process.submit(PARTS[part], contender, arguments).result()
            except Unavailable:
                print(f"Left out, as it cannot run here: {contender.name}")
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1) + "\n")
        for row in rows.values() if part == "step" else ():
            row["speed_up"] = next(iter(rows.values()))["step_ms"] / row["step_ms"]
        print(f"\n{as_table(rows)}", flush=True)


if __name__ == "__main__":
    main()
