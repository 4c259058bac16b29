"""How the user hears of trouble: an exception for mistakes, and a notice for what is worked around."""

import difflib
import logging
from collections.abc import Collection, Iterable

MAX_MESSAGE_LENGTH = 2000

# Printed on stderr, unless the caller has set up logging.
notice = logging.getLogger("hcapsnet").warning


def shortened(text: str, length: int = MAX_MESSAGE_LENGTH) -> str:
    """Without its middle if it is too long: a message opens with the cause and ends with the advice."""
    kept = (length - len(" [...] ")) // 2
    return text if len(text) <= length else f"{text[:kept]} [...] {text[-kept:]}"


class UsageError(ValueError):
    """Bad input or options. The command line prints the message alone, with no traceback."""

    def __str__(self) -> str:
        return shortened(super().__str__())


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A question that names the nearest of the `known` names, or nothing if none is near."""
    by_lower_case = {other.lower(): other for other in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return f"did you mean {by_lower_case[close[0]]!r}?" if close else ""


def check_names(kind: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse the name of a model, a setting or the like that is not `known`, and suggest the nearest."""
    for name in given:
        if name not in known:
            hint = did_you_mean(name, known) or f"choose from {', '.join(known)}"
            raise UsageError(f"unknown {kind} {name!r}; {hint}")
