"""Results as text for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from hcapsnet.formatting import HIERARCHICAL_METRICS, LEVEL_METRICS, counted, percent

_DECODINGS = {"argmax": "Each level's best class (argmax)", "path": "Best valid path"}


def metrics_table(metrics: Mapping[str, Any]) -> str:
    lines = [f"Results on {counted(metrics['images'], 'test image')}, in %"]
    for key, title in _DECODINGS.items():
        decoding = metrics["decodings"][key]
        rows = [["level", *LEVEL_METRICS.values()]]
        for name, level in decoding["levels"].items():
            rows.append([name, *(percent(level[column]) for column in LEVEL_METRICS)])
        figures = [
            f"{label} {percent(decoding['hierarchical'][name])}"
            for name, label in HIERARCHICAL_METRICS.items()
        ]
        lines += ["", title, *_aligned(rows), f"  Hierarchical: {', '.join(figures)}"]
    return "\n".join(lines)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    width = max(len(row[0]) for row in rows)
    return [f"  {row[0]:<{width}}" + "".join(f"{cell:>11}" for cell in row[1:]) for row in rows]
