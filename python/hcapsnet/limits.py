"""The largest things that a new run may ask for, and whether the memory for them is there."""

from collections.abc import Mapping, Sequence
from typing import Any

from hcapsnet.errors import UsageError

MAX_IMAGE_SIZE = 8192
MAX_LEVELS = 100
MAX_CLASSES = 200_000
# They cost time rather than memory, so counting bytes would not find a slip of the finger.
MAX_SETTINGS = {
    "iterations": 1000,
    "ensemble": 100,
    "convolutions": 100,
    "stacked_layers": 100,
    "primary_stride": MAX_IMAGE_SIZE,
}


def check_image_size(side: int | None) -> None:
    if side is not None and side > MAX_IMAGE_SIZE:
        raise UsageError(f"--image-size must be at most {MAX_IMAGE_SIZE}, not {side}")


def check_settings(settings: Mapping[str, Any]) -> None:
    for name, limit in MAX_SETTINGS.items():
        if isinstance(value := settings.get(name), int) and value > limit:
            raise UsageError(f"{name} must be at most {limit}, not {value}")


def check_level_sizes(sizes: Sequence[int]) -> None:
    for count, limit, what in ((len(sizes), MAX_LEVELS, "levels"), (sum(sizes), MAX_CLASSES, "classes")):
        if count > limit:
            raise UsageError(
                f"the hierarchy has {count:,} {what}, and training takes at most {limit:,}; "
                "choose the columns that are levels with --levels"
            )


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
