"""Images that belong on one side of a split: those of one patient, video or specimen, and copies."""

import os
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path

from hcapsnet.data.record import digest
from hcapsnet.errors import UsageError

GROUP_WORDS = (
    "patient|subject|participant|person|donor|specimen|individual|lesion|case|study|exam|scan"
    "|video|clip|track|slide|session"
)


def group_in(name: str, pattern: str | None) -> tuple[str | None, int]:
    r"""The group that a pattern finds in a file's name, or in its whole path if the pattern has a slash.

    With it comes the index of the path's part in which the group ends.

    Example:
        >>> group_in("cod/fish_12_3.png", r"fish_(\d+)")
        ('12', 1)
    """
    if pattern is None:
        return None, -1
    searched = name if "/" in pattern else os.path.basename(name)
    try:
        found = re.search(pattern, searched)
    except re.error as error:
        raise UsageError(f"--group-by {pattern!r} is neither a column nor a pattern: {error}") from error
    if not found or not (group := found[min(1, found.re.groups)]):
        raise UsageError(f"--group-by {pattern!r} is no column, and as a pattern it finds nothing in {name}")
    return group.strip("/"), name.count("/") - searched[found.end(min(1, found.re.groups)) - 1 :].count("/")


def copies_among(sources: Sequence[Path | int]) -> dict[Path | int, Hashable]:
    """A key for each file that may have a copy; copies share theirs. Only files of equal size are read."""
    sizes: dict[Path, int] = {}
    for source in sources:
        if isinstance(source, Path):
            with suppress(OSError, ValueError):  # Decoding meets the same fault, and reports it.
                sizes[source] = source.stat().st_size
    counts = Counter(sizes.values())
    keys: dict[Path | int, Hashable] = {}
    for path in (path for path, size in sizes.items() if counts[size] > 1):
        with suppress(OSError):
            keys[path] = digest(path.read_bytes())
    return keys
