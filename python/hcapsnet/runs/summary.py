"""A run's results as text for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from hcapsnet.data.loading import skipped_lines
from hcapsnet.formatting import HIERARCHICAL_METRICS, LEVEL_METRICS, counted, percent, table

_DECODINGS = {"argmax": "Each level's best class (argmax)", "path": "Best valid path"}
_WORST_CLASSES = 10


def metrics_table(metrics: Mapping[str, Any]) -> str:
    """The figures of metrics.json as tables."""
    lines = [f"Results on {counted(metrics['images'], 'test image')}, in %"]
    leaves = metrics["leaves"]
    if metrics.get("skipped"):
        lines.append(skipped_lines(metrics["skipped"]))
    if leaves["images"]:
        lines += [
            "",
            f"Accuracy on the leaves: {percent(leaves['accuracy'])} of {counted(leaves['images'], 'image')}; "
            f"mean recall {percent(leaves['mean_recall'])}",
        ]
    if leaves["severity"] is not None:
        lines.append(
            f"Severity of mistakes: {leaves['severity']:.2f} (the mean number of levels up to the lowest "
            "common ancestor)"
        )
    for key, title in _DECODINGS.items():
        decoding = metrics["decodings"][key]
        header, rows = ["level", *LEVEL_METRICS.values(), "images"], []
        for name, level in decoding["levels"].items():
            rows.append(
                [name, *(percent(level[column]) for column in LEVEL_METRICS), str(level["images"] or "-")]
            )
        figures = [
            f"{label} {percent(decoding['hierarchical'][name])}"
            for name, label in HIERARCHICAL_METRICS.items()
        ]
        lines += ["", title, table(header, rows, markdown=False), f"  Hierarchical: {', '.join(figures)}"]
    if metrics["thresholds"]:
        lines += [
            "",
            "With --min-probability: accuracy (share answered)",
            _thresholds(metrics["thresholds"]),
        ]
    if leaves["images"]:
        lines += _worst_classes(leaves["classes"])
    return "\n".join(lines)


def _thresholds(thresholds: Sequence[Mapping[str, Any]]) -> str:
    rows = []
    for row in thresholds:
        pairs = zip(row["accuracy"].values(), row["answered"].values(), strict=True)
        rows.append(
            [str(row["min_probability"]), *(f"{percent(right)} ({percent(share)})" for right, share in pairs)]
        )
    return table(["minimum", *thresholds[0]["answered"]], rows, markdown=False)


def _worst_classes(classes: Sequence[Mapping[str, Any]]) -> list[str]:
    rows = [[c["name"], percent(c["recall"]), str(c["images"])] for c in classes[:_WORST_CLASSES]]
    rest = f" ({len(rows)} of {len(classes):,}; evaluate --json has all)" if len(rows) < len(classes) else ""
    lines = ["", f"Recall, worst first{rest}", table(["class", "recall", "images"], rows, markdown=False)]
    if never := sum(not c["predicted"] for c in classes):
        lines.append(
            f"  Never predicted: {never:,} of {len(classes):,} classes. "
            "If they are rare, train with --set balance=true."
        )
    return lines
