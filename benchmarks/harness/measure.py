"""Check, weigh and time the contenders of some cases, all in one race."""

import time
from argparse import Namespace
from dataclasses import dataclass, field
from typing import Any

import torch

from harness import accuracy, machine, timing
from harness.case import OTHER, OURS, Case
from harness.runner import Runner, Worker

_PEAK = ("multiply-add loop",)
# OpenMP's threads spin for some milliseconds after their last work, on cores that the next process needs.
_SECONDS_TO_SETTLE = 0.03


@dataclass
class Row:
    """The results of one case at one precision and pass."""

    case: Case
    precision: str
    pass_name: str
    # Each has "error", "working_bytes" and the quartiles of "seconds", or why it is "skipped" or "wrong".
    contenders: dict[str, dict[str, Any]]
    floor: dict[str, float] = field(default_factory=dict)  # "seconds", and the rates behind them
    kernel_seconds: dict[str, float] = field(default_factory=dict)

    def seconds(self, *contenders: str) -> float | None:
        """The median time of the fastest of those contenders that were timed."""
        results = [self.contenders.get(name, {}) for name in contenders]
        return min((result["seconds"][1] for result in results if "seconds" in result), default=None)

    def speedup(self, *contenders: str) -> float | None:
        """How many times faster we are than the best of those contenders, by default of all baselines."""
        return ratio(
            self.seconds(*(contenders or self.contenders.keys() - {OURS, OTHER})), self.seconds(OURS)
        )


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def measure(cases: list[Case], precision: str, arguments: Namespace, workers: dict[str, Worker]) -> list[Row]:
    """A row for each case and pass. The cases take turns, so their times can be compared with each other."""
    device, local = arguments.device, Runner(arguments.device, precision)
    remote: dict[str, Runner] = {name: each.start_race(device, precision) for name, each in workers.items()}
    torch.compiler.reset()  # Dynamo recompiles a function only a few times, and with fullgraph then raises.
    rows = [row for case in cases for row in _enter(case, local, remote, arguments)]
    floored = [row for row in rows if row.case.least_work and arguments.path != "reference"]
    if floored and device.type == "cpu":  # A CPU's peak drifts with its host, so it takes its turns too.
        local.enter(_PEAK, arguments.budget * cases[0].budget_share / 2, machine.multiply_add_loop)

    for turn in range(1, timing.TURNS + 1):
        for runner in (*remote.values(), local):
            time.sleep(_SECONDS_TO_SETTLE if remote else 0)
            runner.take_turn(turn)
    timings = {key: times for runner in (*remote.values(), local) for key, times in runner.timings().items()}
    for row in rows:
        for name, result in row.contenders.items():
            result |= timings.get((row.case.name, row.pass_name, name), {})
    for row in floored:
        if device.type == "cpu":
            flops = machine.multiply_add_loop() / timings[_PEAK]["seconds"][0]
        else:
            flops = machine.gpu_flops(device, precision)
        row.floor = floor(row.case.least_work[row.pass_name], precision, flops, machine.copy_rate(device))
    return rows


def floor(work: tuple[int, int], precision: str, flops: float, bytes_per_second: float) -> dict[str, float]:
    """The longer of the times for a case's operations and for the numbers it moves, with the rates used."""
    seconds = max(work[0] / flops, work[1] * machine.DTYPES[precision].itemsize / bytes_per_second)
    return {"seconds": seconds, "flops": flops, "bytes_per_second": bytes_per_second}


def _enter(case: Case, local: Runner, remote: dict[str, Runner], arguments: Namespace) -> list[Row]:
    """Check and weigh each contender, and enter it in the race. The rows still lack their times."""
    truth = case.definition and accuracy.Truth(case.definition, case, local.inputs(case), local.precision)

    def enter(name: str, pass_name: str) -> dict[str, Any]:
        needed = case.numbers_needed.get(name, 0) * machine.DTYPES[local.precision].itemsize / 1e9
        if needed > arguments.memory_gb:
            return {"skipped": f"may need {needed:.3g} GB"}
        runner = remote.get(name, local)
        try:
            results, working_bytes = runner.try_out(case, OURS if name == OTHER else name, pass_name)
            error = truth.error(results) if truth else 0
            del results
            # An inexact baseline stays in the race, with its error on record.
            if name == OURS and truth and not truth.accepts(error):
                return {"wrong": f"differs from float64 by {error:.1e}"}
            runner.enter((case.name, pass_name, name), arguments.budget * case.budget_share)
        except torch.OutOfMemoryError:
            if name == OURS:
                raise
            return {"skipped": "ran out of memory"}
        return {"error": error, "working_bytes": working_bytes} if truth else {}

    names = dict.fromkeys(
        [*remote, *(name for name in case.forms if name in (arguments.contenders or [name]))]
    )
    return [
        Row(case, local.precision, pass_name, {name: enter(name, pass_name) for name in names})
        for pass_name in arguments.passes
    ]
