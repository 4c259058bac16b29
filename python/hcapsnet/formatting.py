"""Figures as people read them."""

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


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.2f}"
