"""Put the findings about the runs into the page's template, and write it."""

import os
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from hcapsnet.errors import UsageError
from hcapsnet.formatting import HIERARCHICAL_METRICS, LEVEL_METRICS, percent
from hcapsnet.report.capsules import SWEEP_OFFSETS
from hcapsnet.report.curves import plot_by_epoch
from hcapsnet.report.findings import Findings, examine
from hcapsnet.report.pictures import svg
from hcapsnet.runs.devices import choose_device
from hcapsnet.runs.folder import RunFolder
from hcapsnet.runs.outputs import REPORT, write_atomically


def write_report(
    runs: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str] | None = None,
    *,
    device: str | None = None,
) -> Path:
    """Write one self-contained HTML page about a run, or about several side by side.

    Args:
        runs: run folders, as in `write_report(["runs/photos"])`.
        out: the page, or its folder. By default RUN/report.html, or ./report.html for several runs.
            An existing file is replaced only if it is such a report.
        device: where the models score their test images; by default a GPU, if there is one.

    Returns:
        The page's path.
    """
    folders = list({os.path.realpath(folder.path): folder for folder in map(RunFolder, runs)}.values())
    if not folders:
        raise UsageError("name at least one run folder")
    for folder in folders:
        folder.read_checkpoint(verify=False)  # Refuse a wrong folder before the slow work on the others.
    chosen = choose_device(device)
    path = REPORT.place(out or (folders[0].path if len(folders) == 1 else Path()))
    findings = [
        examine(label, folder, chosen) for label, folder in zip(_labels(folders), folders, strict=True)
    ]
    # File names that are not valid Unicode show as escapes.
    write_atomically(path, _render(findings).encode(errors="backslashreplace"))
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
        plots = {"Accuracy": svg(accuracy)}
        if any(r["level_weights"] != h[0]["level_weights"] for h in histories.values() for r in h):
            plots["Loss weights"] = svg(plot_by_epoch(histories, "level_weights"))
    return environment.get_template("page.html").render(
        runs=runs,
        plots=plots,
        sweep_offsets=SWEEP_OFFSETS,
        hierarchical_metrics=HIERARCHICAL_METRICS,
        level_metrics=LEVEL_METRICS,
    )
