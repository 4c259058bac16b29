"""Clocks: wall time on any device, and on a GPU the device time of a CUDA graph's replay."""

import math
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

MIN_SAMPLES, MAX_SAMPLES = 3, 40
Call = Callable[[], object]
Timing = dict[str, float]


def main_clock(device_type: str) -> str:
    """The clock that ratios and targets use."""
    return "graph" if device_type == "cuda" else "wall"


def time_call(call: Call, device: torch.device, budget: float) -> dict[str, Timing]:
    """Seconds for one call, by each clock that the device has, spending about ``budget`` on each."""
    timings = {"wall": _sample(partial(_wall_seconds, call, device), budget)}
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            call()
        graph.replay()
        cache_size = torch.cuda.get_device_properties(device).L2_cache_size
        flush = torch.empty(4 * cache_size, dtype=torch.uint8, device=device)
        timings["graph"] = _sample(partial(_warm_seconds, graph), budget)
        timings["graph-flushed"] = _sample(partial(_flushed_seconds, graph, flush), budget)
    return timings


def _sample(seconds_each: Callable[[int], float], budget: float) -> Timing:
    """The median and quartiles of samples that each average enough calls to dwarf the clock's own cost."""
    started = time.perf_counter()
    first = seconds_each(1)
    calls = max(1, math.floor(budget / MAX_SAMPLES / (time.perf_counter() - started)))
    samples = [first] if calls == 1 else []
    while len(samples) < MIN_SAMPLES or (
        len(samples) < MAX_SAMPLES and time.perf_counter() - started < budget
    ):
        samples.append(seconds_each(calls))
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return {"median": median, "low": low, "high": high, "samples": len(samples), "calls_per_sample": calls}


def _wall_seconds(call: Call, device: torch.device, calls: int) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    for _ in range(calls):
        call()
    wait()
    return (time.perf_counter() - started) / calls


def _recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _warm_seconds(graph: torch.cuda.CUDAGraph, calls: int) -> float:
    start = _recorded_event()
    for _ in range(calls):
        graph.replay()
    end = _recorded_event()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


def _flushed_seconds(graph: torch.cuda.CUDAGraph, flush: torch.Tensor, calls: int) -> float:
    spans = []
    for _ in range(calls):
        flush.zero_()
        start = _recorded_event()
        graph.replay()
        spans.append((start, _recorded_event()))
    torch.cuda.synchronize()
    return statistics.mean(start.elapsed_time(end) for start, end in spans) / 1e3
