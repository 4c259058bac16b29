"""The CUDA calls around capturing a step in a graph."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from hcapsnet_ext import plans


@contextmanager
def preparing(device: torch.device, tune_plans: bool) -> Iterator[None]:
    """Where a step is warmed up and captured: on a side stream, where cuDNN tunes itself."""
    if device.type != "cuda":
        yield
        return
    # One side stream throughout: gradients accumulate on the stream where their hooks were made.
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        with torch.cuda.stream(side), plans.tuning() if tune_plans else nullcontext():
            yield
    finally:
        torch.backends.cudnn.benchmark = before
    main.wait_stream(side)


@contextmanager
def without_waiting() -> Iterator[None]:
    """Raise where the host waits for the GPU. A capture forbids that too, but is hard to recover from."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def record(step: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """A graph of `step` on the current stream. Recording it runs nothing."""
    gc.collect()  # an old graph that is collected during the capture would invalidate it
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    try:
        # "thread_local" lets other threads, such as NCCL's watchdog, call CUDA meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
    except Exception:
        # A failed capture can leave the generator refusing to draw outside one. A copy of its state does not.
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        generator.graphsafe_set_state(generator.clone_state())
        raise
    return graph
