"""Clocks: wall time on any device, and on a GPU the device time of a CUDA graph's replay."""

import statistics
import time
from collections.abc import Callable

import torch

MIN_SAMPLES, MAX_SAMPLES, TURNS = 3, 40, 8
_LONG_CALL = 0.5  # seconds, beside which the caches that another contender has cooled do not count
Call = Callable[[], object]


class Sampler:
    """Times a call for about ``budget`` seconds, in samples that each dwarf the clock's own cost."""

    def __init__(self, clock: Callable[[Call, int], float], call: Call, budget: float) -> None:
        self.clock, self.call, self.budget = clock, call, budget
        self.samples: list[float] = []
        self.calls, self.spent = 1, 0.0

    def take(self, share: float) -> None:
        """Go on until this share of the work is done."""
        is_warm = False
        while (count := len(self.samples)) < share * MIN_SAMPLES or (
            count < share * MAX_SAMPLES and self.spent < share * self.budget
        ):
            seconds = self.clock(self.call, self.calls if is_warm else 1)
            if is_warm or seconds > _LONG_CALL:
                self.samples.append(seconds)
                self.spent += seconds * self.calls
            elif not self.samples:
                self.calls = max(1, int(self.budget / MAX_SAMPLES / seconds))
            is_warm = True

    def quartiles(self) -> list[float]:
        return statistics.quantiles(self.samples, n=4, method="inclusive")


def wall_clock(call: Call, calls: int, wait: Call = lambda: None) -> float:
    """The seconds for each of that many calls."""
    wait()
    started = time.perf_counter()
    for _ in range(calls):
        call()
    wait()
    return (time.perf_counter() - started) / calls


def _device_clock(call: Call, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


def time_call(call: Call, device: torch.device, budget: float) -> dict[str, list[float]]:
    """The quartiles of a call's "seconds". A GPU times a graph, and adds "eager_seconds" of wall time."""

    def quartiles(clock: Callable[[Call, int], float], call: Call) -> list[float]:
        sampler = Sampler(clock, call, budget)
        sampler.take(1)
        return sampler.quartiles()

    if device.type != "cuda":
        return {"seconds": quartiles(wall_clock, call)}
    eager = quartiles(lambda call, calls: wall_clock(call, calls, torch.cuda.synchronize), call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        call()
    graph.replay()
    return {"seconds": quartiles(_device_clock, graph.replay), "eager_seconds": eager}
