"""Results as text for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from hcapsnet.formatting import percent

_DECODINGS = {"argmax": "Each level's best class (argmax)", "path": "Best valid path"}
_LEVEL_COLUMNS = {"accuracy": "accuracy", "precision": "precision", "recall": "recall", "f1": "F1"}
_HIERARCHICAL = {
    "precision": "hierarchical precision",
    "recall": "hierarchical recall",
    "f1": "hierarchical F1",
    "consistency": "consistency",
    "exact_match": "exact match",
}


def metrics_table(metrics: Mapping[str, Any]) -> str:
    lines = [f"Results on {metrics['images']:,} test images, in %"]
    for key, title in _DECODINGS.items():
        decoding = metrics["decodings"][key]
        rows = [["level", *_LEVEL_COLUMNS.values()]]
        for name, level in decoding["levels"].items():
            rows.append([name, *(percent(level[column]) for column in _LEVEL_COLUMNS)])
        rows += [[label, percent(decoding["hierarchical"][name])] for name, label in _HIERARCHICAL.items()]
        lines += ["", title, *_aligned(rows)]
    return "\n".join(lines)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    width = max(len(row[0]) for row in rows)
    return [f"  {row[0]:<{width}}" + "".join(f"{cell:>11}" for cell in row[1:]) for row in rows]
