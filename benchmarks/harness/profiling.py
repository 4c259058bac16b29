"""Where a call's memory and time go."""

import importlib
import itertools
import os

import torch
from torch.profiler import ProfilerActivity, profile

from harness.case import Step

_PROFILED_CALLS = 5


def run_and_weigh(step: Step, device: torch.device) -> tuple[tuple[torch.Tensor, ...], int]:
    """A call's results, and its peak allocation in bytes beyond its inputs and those results."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = step()
        peak = torch.cuda.max_memory_allocated() - before
    else:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs each start and stop.
        # The CPU allocator keeps no statistics, but tells the profiler of each allocation and release.
        with torch.autograd.profiler.profile(profile_memory=True) as profiler:
            results = step()
        assert profiler is not None and profiler.kineto_results is not None
        events = sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns())
        peak = max(
            itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"), default=0
        )
    return results, max(0, peak - sum(result.nbytes for result in results))


def kernel_seconds(step: Step, device: torch.device) -> dict[str, float]:
    """Seconds in each native kernel for one call, the longest first."""
    step()
    if device.type == "cuda":
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for _ in range(_PROFILED_CALLS):
                step()
            torch.cuda.synchronize()
        events = [
            event for event in profiler.key_averages() if event.device_type == torch.autograd.DeviceType.CUDA
        ]
        totals = {event.key: event.device_time_total / 1e6 for event in events}
    else:
        # Imported late, so that the reference can be timed where the kernels are not built.
        profile_cpu = importlib.import_module("hcapsnet_ext._core").profile_cpu
        profile_cpu(True)
        for _ in range(_PROFILED_CALLS):
            step()
        totals = profile_cpu(False)
    return {
        name: totals[name] / _PROFILED_CALLS for name in sorted(totals, key=totals.__getitem__, reverse=True)
    }
