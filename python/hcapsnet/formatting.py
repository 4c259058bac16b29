"""Figures as people read them."""

from collections.abc import Collection, Iterable, Sequence
from itertools import islice

# The labels of the keys in metrics.json.
LEVEL_METRICS = {"accuracy": "accuracy", "precision": "precision", "recall": "recall", "f1": "F1"}
HIERARCHICAL_METRICS = {
    "exact_match": "exact match",
    "consistency": "consistency",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Collection[str], separator: str = ", ", *, width: int = 120, count: int = 5) -> str:
    """The first few names, each cut to `width`, and a count of the rest."""
    shown = (name if len(name) <= width else f"{name[:width]}…" for name in islice(names, count))
    rest = len(names) - count
    before_rest = separator if "\n" in separator else " "
    return separator.join(shown) + (f"{before_rest}and {rest:,} more" if rest > 0 else "")


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.2f}"


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1, markdown: bool = True
) -> str:
    """Markdown, or padded for a terminal. The columns after the first `text_columns` are set to the right."""
    if markdown:
        rule = ["---" if column < text_columns else "--:" for column in range(len(header))]
        return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
    columns = [
        [(cell.ljust if number < text_columns else cell.rjust)(max(map(len, column))) for cell in column]
        for number, column in enumerate(zip(header, *rows, strict=True))
    ]
    return "\n".join("  " + "   ".join(cells) for cells in zip(*columns, strict=True))
