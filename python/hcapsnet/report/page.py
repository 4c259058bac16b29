"""Put the findings about the runs into the page's template, and write it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from hcapsnet.errors import UsageError
from hcapsnet.formatting import percent
from hcapsnet.report.capsules import SWEEP_OFFSETS
from hcapsnet.report.curves import plot_by_epoch
from hcapsnet.report.findings import Findings, examine
from hcapsnet.report.pictures import svg
from hcapsnet.runs.folder import RunFolder, write_atomically

_DECODINGS = ("argmax", "path")
_LEVEL_METRICS = {"accuracy": "accuracy", "precision": "precision", "recall": "recall", "f1": "F1"}
_HIERARCHICAL_METRICS = {
    "exact_match": "exact match",
    "consistency": "consistency",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
}


class MetricRow(NamedTuple):
    name: str
    values: list[list[float | None]]  # for each run, for each decoding


def write_report(runs: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str] | None = None) -> Path:
    """Write the page and return its path: by default RUN/report.html, or ./report.html for several runs."""
    folders = list({os.path.realpath(folder.path): folder for folder in map(RunFolder, runs)}.values())
    if not folders:
        raise UsageError("name at least one run folder")
    for folder in folders:
        folder.read_checkpoint()  # Refuse a wrong folder before the slow work on the others.
    path = _destination(folders, out)
    findings = list(map(examine, _labels(folders), folders))
    # File names that are not valid Unicode show as escapes.
    write_atomically(path, _render(findings).encode(errors="backslashreplace"))
    return path


def _destination(folders: Sequence[RunFolder], out: str | os.PathLike[str] | None) -> Path:
    path = Path(out).expanduser() if out is not None else folders[0].path if len(folders) == 1 else Path()
    if path.is_dir():
        path /= "report.html"
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{path} exists and is not an HTML page; choose another --out")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create {path.parent}: {error.strerror}") from error
    return path


def _labels(folders: Sequence[RunFolder]) -> list[str]:
    """Folder names, with as many of their parents as it takes to tell them apart."""
    paths = [Path(os.path.abspath(folder.path)) for folder in folders]
    count = 1
    while len(set(labels := [Path(*path.parts[-count:]).as_posix() for path in paths])) < len(paths):
        count += 1
    return labels


def _render(runs: Sequence[Findings]) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=percent, thousands="{:,}".format)
    plots = {}
    if histories := {run.label: run.history for run in runs if run.history}:
        accuracy = plot_by_epoch(histories, "accuracy", panels="level" if len(histories) > 1 else "run")
        plots = {"Accuracy": svg(accuracy), "Loss weights": svg(plot_by_epoch(histories, "level_weights"))}
    return environment.get_template("page.html").render(
        runs=runs, metrics=_metric_groups(runs), plots=plots, sweep_offsets=SWEEP_OFFSETS
    )


def _metric_groups(runs: Sequence[Findings]) -> list[tuple[str, list[MetricRow]]]:
    def rows(names: dict[str, str], *keys: str) -> list[MetricRow]:
        return [
            MetricRow(
                name,
                [[_look_up(run.metrics, "decodings", d, *keys, key) for d in _DECODINGS] for run in runs],
            )
            for key, name in names.items()
        ]

    levels = dict.fromkeys(level for run in runs for level in run.config.hierarchy.level_names)
    by_level = [(level, rows(_LEVEL_METRICS, "levels", level)) for level in levels]
    return [("hierarchical", rows(_HIERARCHICAL_METRICS, "hierarchical")), *by_level]


def _look_up(tree: Any, *keys: str) -> Any:
    for key in keys:
        tree = (tree or {}).get(key)
    return tree
