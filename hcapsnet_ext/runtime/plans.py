"""Which of its ways to run a routing a GPU takes: by rule, by the user's order, or by the clock.

Every plan keeps the same state for the backward pass, so each pass has a plan of its own. The settings
hold for the whole process, since autograd runs backward passes on other threads.
"""

import hashlib
import json
import os
import statistics
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_TIMED_RUNS = 7
# The default plan stays unless another beats it by more than the clock's noise.
_REQUIRED_GAIN = 0.03
# Far above what rounding to bfloat16 does, and far below what a broken kernel does.
_LARGEST_DIFFERENCE = 0.1


class _Settings(NamedTuple):
    tunes: bool = False
    forced: str | None = None
    listed: list[list[str]] | None = None


class Pass(NamedTuple):
    """A launch that is ready but for its plan."""

    plans: dict[str, int]  # their numbers by their names, with the default first
    description: str  # of everything but the tensors' values
    run: Callable[[int], None]  # can be repeated
    results: Sequence[Tensor]


_DEFAULTS = _settings = _Settings()
_winners: dict[str, str] = {}


@contextmanager
def _using(settings: _Settings) -> Iterator[None]:
    global _settings
    before, _settings = _settings, settings
    try:
        yield
    finally:
        _settings = before


def tuning(enabled: bool = True) -> AbstractContextManager[None]:
    """Time the GPU's plans for each new shape, and run the fastest. Winners are remembered on disk.

    A plan can win only if its results agree with the default plan's. If one of a shape's first results is all
    zeros or not finite, they cannot be compared, and the default runs for the rest of the process. Nothing is
    timed during a graph capture, and in torch's deterministic mode the default plan runs.

    Args:
        enabled: False turns tuning off inside the context.

    Returns:
        A context manager.

    Examples:
        >>> u, weight = torch.randn(2, 32, 8), torch.randn(32, 10, 16, 8)  # only a GPU has plans
        >>> with plans.tuning():
        ...     v = dynamic_routing(u, weight)
    """
    return _using(_settings._replace(tunes=enabled))


def forced(name: str) -> AbstractContextManager[None]:
    """Make every routing on a GPU run one plan, or raise `ValueError` if it has no such plan.

    Args:
        name: A name from `candidates`.

    Returns:
        A context manager.

    Examples:
        >>> u, weight = torch.randn(2, 32, 8), torch.randn(32, 10, 16, 8)  # only a GPU has plans
        >>> for name in plans.candidates(lambda: dynamic_routing(u, weight)):
        ...     with plans.forced(name):
        ...         v = dynamic_routing(u, weight)
    """
    return _using(_settings._replace(forced=name))


def candidates(function: Callable[[], object]) -> list[str]:
    """List the plans that all the GPU routings in a function have in common.

    Args:
        function: It is called once, without arguments.

    Returns:
        The names of the plans, with the default first. The list is empty if nothing ran on a GPU.

    Examples:
        >>> u, weight = torch.randn(2, 32, 8), torch.randn(32, 10, 16, 8)  # only a GPU has plans
        >>> plans.candidates(lambda: dynamic_routing(u, weight))
        []
    """
    listed: list[list[str]] = []
    with _using(_Settings(listed=listed)):
        function()
    return [name for name in listed[0] if all(name in names for names in listed)] if listed else []


class Trial(threading.local):
    """The first-use check's own choice of plans, which overrides the user's settings on that thread alone."""

    turn: int | None = None
    turns = 1

    def choose(self, offered: dict[str, int]) -> int:
        """The first plan of one arithmetic."""
        firsts: dict[str, int] = {}
        for name, number in offered.items():
            firsts.setdefault(name.partition("-")[0], number)
        self.turns = max(self.turns, len(firsts))
        return list(firsts.values())[(self.turn or 0) % len(firsts)]


trial = Trial()


def each_arithmetic() -> Iterator[None]:
    """Repeat a loop's body until its launches have run in every arithmetic that their plans offer."""
    trial.turn, trial.turns = 0, 1
    while trial.turn < trial.turns:
        yield
        trial.turn += 1
    trial.turn = None


def is_tuning() -> bool:
    """Whether plans are being timed, forced or listed, so that a launch on a GPU must call `choose`."""
    return _settings != _DEFAULTS


def choose(launch: Pass) -> int:
    """The number of the plan to run."""
    names, (tunes, name, listed) = list(launch.plans), _settings
    if listed is not None:
        listed.append(names)
    if name is not None and name not in names:
        raise ValueError(f"this routing has no plan {name!r} on this GPU, only {', '.join(names)}")
    if name is None and tunes and len(names) > 1 and not torch.are_deterministic_algorithms_enabled():
        name = _winner(launch)
    return launch.plans[name or names[0]]


def _winner(launch: Pass) -> str | None:
    device = launch.results[0].device
    key = f"{_gpu_name(device)}; {launch.description}"
    if key not in _winners:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        file = cache / "hcapsnet" / "plans" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
        if (stored := _read(file)) in list(launch.plans):
            _winners[key] = stored
        elif not _is_capturing(device):
            try:
                seconds = _time_plans(launch)
            except (torch.OutOfMemoryError, MemoryError):
                seconds = {}
            _winners[key] = default = next(iter(launch.plans))
            # Without timings the default stays for this process alone. To try again at the next call
            # would wait for the GPU, which the rehearsal of a graph's capture forbids.
            if seconds:
                best = min(seconds, key=seconds.__getitem__)
                if seconds[best] < (1 - _REQUIRED_GAIN) * seconds[default]:
                    _winners[key] = best
                _write(file, {"winner": _winners[key], "seconds": seconds, "problem": key})
    return _winners.get(key)


def _time_plans(launch: Pass) -> dict[str, float]:
    """Seconds for each plan that agrees with the default. Empty if any result gives nothing to compare."""
    (default, number), *others = launch.plans.items()
    seconds = {default: _seconds(launch, number)}
    expected = [result.clone() for result in launch.results]
    # A wrong kernel turns zeros into zeros too.
    if not all(result.isfinite().all() and result.any() for result in expected):
        return {}
    for name, number in others:
        for result in launch.results:
            result.fill_(torch.nan)
        taken = _seconds(launch, number)
        pairs = zip(launch.results, expected, strict=True)
        if all(_length(result - exact) <= _LARGEST_DIFFERENCE * _length(exact) for result, exact in pairs):
            seconds[name] = taken
        else:
            warnings.warn(
                f"hcapsnet: the plan {name} is left out, as its results differ from {default}'s", stacklevel=2
            )
    return seconds


def _length(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))


def _read(file: Path) -> Any:
    try:
        return json.loads(file.read_text("utf-8"))["winner"]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write(file: Path, entry: dict[str, object]) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{os.getpid()}")  # other processes may be reading
        draft.write_text(json.dumps(entry), "utf-8")
        draft.replace(file)
    except OSError as error:
        warnings.warn(
            f"hcapsnet: the fastest plan cannot be remembered in {file.parent} ({error.strerror})",
            stacklevel=2,
        )


def _gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _seconds(launch: Pass, number: int) -> float:
    """The GPU's time. Clearing a buffer before each run empties L2, and lets the host get ahead."""
    device = launch.results[0].device
    with torch.cuda.device(device):
        size = max(4 * torch.cuda.get_device_properties(device).L2_cache_size, 1 << 26)
        buffer = torch.empty(size, dtype=torch.uint8, device=device)
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_TIMED_RUNS)]
        launch.run(number)  # loads the kernels
        for start, end in spans:
            buffer.zero_()
            start.record()
            launch.run(number)
            end.record()
        end.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in spans) / 1e3
