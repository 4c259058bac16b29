"""Runs contenders, either in this process or in a worker that has imported another checkout."""

import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import hcapsnet_ext
from harness import machine, profiling, timing
from harness.case import COMPILED, Case, Inputs, compiled, make_step

Key = tuple[str, ...]


class Runner:
    """Times several calls. On a CPU they take turns, since a shared host's speed drifts within seconds."""

    def __init__(self, device: torch.device, precision: str) -> None:
        self.device, self.precision = device, precision
        self._inputs: dict[str, Inputs] = {}
        self._timings: dict[Key, dict[str, list[float]]] = {}
        self._waiting: dict[Key, timing.Sampler] = {}

    def inputs(self, case: Case) -> Inputs:
        if case.name not in self._inputs:
            self._inputs[case.name] = case.make_inputs(self.device).converted(machine.DTYPES[self.precision])
        return self._inputs[case.name]

    def try_out(self, case: Case, contender: str, pass_name: str) -> tuple[list[torch.Tensor], int]:
        """One call's results and its working memory in bytes."""
        form, is_compiled = case.forms[contender], contender.startswith(COMPILED)
        self._tried = make_step(compiled(form) if is_compiled else form, self.inputs(case), pass_name)
        if is_compiled or self.device.type == "cuda":
            self._tried()  # Compiled code and cuBLAS's workspace are not a call's working memory.
        results, working_bytes = profiling.run_and_weigh(self._tried, self.device)
        return [result.detach() for result in results], working_bytes

    def enter(self, key: Key, budget: float, call: timing.Call | None = None) -> None:
        """Enter a call in the race, by default the one that was last tried out."""
        if self.device.type == "cuda":  # At once, so that only one graph holds memory.
            self._timings[key] = timing.time_call(call or self._tried, self.device, budget)
        else:
            self._waiting[key] = timing.Sampler(timing.wall_clock, call or self._tried, budget)

    def take_turn(self, turn: int) -> None:
        """Turns are numbered from 1 to TURNS."""
        for sampler in self._waiting.values():
            sampler.take(turn / timing.TURNS)

    def timings(self) -> dict[Key, dict[str, list[float]]]:
        return self._timings | {key: {"seconds": each.quartiles()} for key, each in self._waiting.items()}


class Worker(ProcessPoolExecutor):
    """Stands in for a `Runner` in another process, which imports hcapsnet from a checkout if one is given."""

    def __init__(self, checkout: Path | None, device: torch.device, backend: str) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        search_path = sys.path.copy()
        # The process starts with its first task, and gets a copy of sys.path.
        sys.path[:0] = [str(checkout.resolve()), str(checkout.resolve() / "python")] if checkout else []
        self.library = self.submit(_find_library, checkout, device, backend)
        sys.path[:] = search_path

    def start_race(self, device: torch.device, precision: str) -> Any:
        self.submit(_start_race, device, precision, torch.get_num_threads()).result()
        return self

    def __getattr__(self, method: str) -> Any:
        return lambda *arguments: pickle.loads(self.submit(_call_runner, method, *arguments).result())


# The rest runs in the worker.
_runner: Runner


def _find_library(checkout: Path | None, device: torch.device, backend: str) -> str:
    """Raises if the backend cannot run there."""
    folder, binary = Path(hcapsnet_ext.__file__).parent, hcapsnet_ext.build_info()["path"]
    # A checkout without a binary may find this one's on sys.path, and would then time our kernels as its own.
    if checkout and not (binary and Path(binary).parent == folder):
        raise ValueError(f"--against {checkout}: {folder} holds no kernels that were built from its sources")
    return f"{folder}, path {hcapsnet_ext.routing_path(device, backend)}"


def _start_race(device: torch.device, precision: str, threads: int) -> None:
    global _runner
    _runner = Runner(device, precision)
    torch.set_num_threads(threads)


def _call_runner(method: str, *arguments: Any) -> bytes:
    """Pickled here, since multiprocessing would send tensors through shared memory, which may be scarce."""
    with machine.running_at(_runner.precision, _runner.device):
        return pickle.dumps(getattr(_runner, method)(*arguments))
