"""Ratios between contenders, and the targets that the project holds them to."""

from collections.abc import Iterable
from typing import Any

from routing_benchmark.contenders import COMPILED, CONTENDERS, OURS, PASSES
from routing_benchmark.measure import Case
from routing_benchmark.shapes import Shape
from routing_benchmark.timing import main_clock

TRAINING = PASSES[0]
MAX_VOTES_TENSORS = 0.4


def median(case: Case, contender: str, pass_name: str, clock: str) -> float | None:
    measured = case["contenders"].get(contender, {}).get(pass_name)
    return measured["seconds"][clock]["median"] if measured else None


def best(case: Case, contenders: Iterable[str], pass_name: str, clock: str) -> float | None:
    return min(filter(None, (median(case, name, pass_name, clock) for name in contenders)), default=None)


def speedup(case: Case, contenders: Iterable[str], pass_name: str, clock: str) -> float | None:
    """How many times faster than the best of those contenders we are, if both sides were timed."""
    ours, theirs = median(case, OURS, pass_name, clock), best(case, contenders, pass_name, clock)
    return theirs / ours if ours and theirs else None


def votes_tensors(case: Case, contender: str) -> float | None:
    """Working memory of forward + backward, in float32 votes tensors."""
    measured = case["contenders"].get(contender, {}).get(TRAINING)
    return measured["working_bytes"] / (4 * Shape(**case["shape"]).votes) if measured else None


def _speed_targets(shape: Shape, precision: str, device: str) -> list[tuple[str, str, str, float]]:
    """Opponent, pass, clock and least speed-up."""
    clock = main_clock(device)
    if shape.group == "options":
        return [("compiled", TRAINING, clock, 2), ("einsum", TRAINING, clock, 1)]
    if shape.group != "plain":
        return [("einsum", name, "wall", 1) for name in PASSES]
    if device != "cuda":
        return [("compiled", TRAINING, clock, 3), ("einsum", TRAINING, clock, 15)]
    compiled, eager = (3 if precision in ("bf16", "fp16") else 4), 15
    if shape.name == "fmnist-coarse":
        compiled, eager = 2, 8
    return [
        ("compiled", TRAINING, clock, compiled),
        ("einsum", TRAINING, clock, eager),
        ("einsum", TRAINING, "wall", 5),
    ]


def judge(case: Case, device: str) -> dict[str, Any]:
    """A case's ratios, and each target with its value. ``met`` is None where a side was not timed."""
    shape, clock = Shape(**case["shape"]), main_clock(device)
    targets = []
    for opponent, pass_name, target_clock, least in _speed_targets(shape, case["precision"], device):
        opponents = COMPILED if opponent == "compiled" else (opponent,)
        value = speedup(case, opponents, pass_name, target_clock)
        # A win over one compiled form proves nothing if the other, which was not asked for, is faster.
        decided = value is not None and (
            value < least or all(name in case["contenders"] for name in opponents)
        )
        met = (value or 0) >= least if decided else None
        key = f"{opponent} {pass_name} {target_clock}"
        targets.append({"key": key, "value": value, "bound": f"≥ {least}", "met": met})
    if shape.group == "plain" and shape.outputs >= 10:
        value = votes_tensors(case, OURS)
        met = None if value is None else value <= MAX_VOTES_TENSORS
        targets.append({"key": "memory", "value": value, "bound": f"≤ {MAX_VOTES_TENSORS}", "met": met})
    baselines = [name for name in CONTENDERS if name != OURS]
    ratios = {}
    for name in PASSES:
        ours = median(case, OURS, name, clock)
        over_floor = ours / case["floor"][name] if ours else None
        ratios[name] = {
            "over_best_baseline": speedup(case, baselines, name, clock),
            "times_floor": over_floor,
        }
    return {"ratios": ratios, "targets": targets}
