"""Our figures and the published ones, under the same names. Shares are in percent."""

import csv
import statistics
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from hcapsnet.formatting import HIERARCHICAL_METRICS, LEVEL_METRICS
from hcapsnet.reproduce.catalogue import LEVELS
from hcapsnet.runs.folder import RunFolder

Figures = dict[str, float]


def of_metrics(metrics: Mapping[str, Any]) -> Figures:
    """Those of path decoding start with "path"; the others take each level's argmax, as the papers do."""
    shares: dict[str, float | None] = {}
    for decoding, prefix in (("argmax", ""), ("path", "path ")):
        found = metrics["decodings"][decoding]
        for level, values in zip(reversed(LEVELS), reversed(found["levels"].values()), strict=False):
            shares |= {f"{prefix}{level} {name}": values[key] for key, name in LEVEL_METRICS.items()}
        for key, name in HIERARCHICAL_METRICS.items():
            kind = "hierarchical " if key in LEVEL_METRICS else ""
            shares[prefix + kind + name] = found["hierarchical"][key]
    return {name: 100 * share for name, share in shares.items() if share is not None}


def of_run(folder: RunFolder) -> Figures:
    metrics = folder.read_metrics()
    times = {"training seconds": metrics["train_seconds"], "start-up seconds": metrics["preparation_seconds"]}
    return of_metrics(metrics) | times


def mean_and_deviation(values: Sequence[float]) -> str:
    spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.2f}{spread}"


@cache
def published() -> dict[tuple[str, str], Figures]:
    """By dataset and row, from Noor and Robles-Kelly's tables and from those of Xi, Bing and Jin."""
    figures = {}
    with Path(__file__).with_name("published.csv").open(encoding="utf-8", newline="") as file:
        for line in csv.DictReader(file):
            key = line.pop("dataset"), line.pop("row")
            figures[key] = {name: float(cell) for name, cell in line.items() if cell}
    return figures
