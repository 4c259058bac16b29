"""The largest things that a new run may ask for, and whether the memory for them is there."""

from collections.abc import Mapping
from typing import Any

from hcapsnet.errors import UsageError

# Most of these cost time rather than memory, so counting bytes would not find a slip of the finger.
LIMITS = {
    "--image-size": 8192,
    "levels": 100,
    "classes": 200_000,  # over all levels
    "iterations": 1000,
    "ensemble": 100,
    "convolutions": 100,
    "stacked_layers": 100,
    "primary_stride": 8192,
}


def check_limits(asked: Mapping[str, Any]) -> None:
    """Refuse any number in `asked` that is above the limit of that name."""
    for name, limit in LIMITS.items():
        if isinstance(value := asked.get(name), int) and value > limit:
            advice = "; choose the columns that are levels with --levels" * (name in ("levels", "classes"))
            raise UsageError(f"{name} must be at most {limit:,}, not {value:,}{advice}")


def check_memory(needs: Mapping[str, int], advice: str, free: int | None = None) -> None:
    """Refuse `needs`, bytes by purpose, if together they exceed `free`: by default the host's."""
    free = free_memory() if free is None else free
    if sum(needs.values()) > free:
        parts = ", ".join(
            f"{_gigabytes(size)} for {what}" for what, size in needs.items() if size >= free / 100
        )
        raise UsageError(
            f"out of memory: this needs at least {parts}, and {_gigabytes(free)} is free; {advice}"
        )


def free_memory() -> int:
    """The host's available bytes, with swap."""
    import psutil

    return psutil.virtual_memory().available + psutil.swap_memory().free


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    words = ("can't allocate memory", "out of memory", "bad_alloc")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.{1 if size >= 10**9 else 3}f} GB"
