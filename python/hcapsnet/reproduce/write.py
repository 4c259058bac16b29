"""A table as Markdown and as CSV."""

import io
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from hcapsnet import formatting
from hcapsnet.reproduce import figures
from hcapsnet.reproduce.catalogue import ROWS, TABLES
from hcapsnet.reproduce.plots import illustrate
from hcapsnet.reproduce.study import Study
from hcapsnet.runs.outputs import OutputKind, write_atomically
from hcapsnet.tables.writing import write_csv

_CSV_HEADER = ("dataset", "row", "figure", "mean", "deviation", "published", "runs", "budget", "conditions")
_PAGE = OutputKind("table.md", b"the sample standard deviation over the seeds")
_SHEET = OutputKind("table.csv", b'"deviation","published","runs"')
_LEGEND = (
    "These are test figures, in percent unless a column says seconds: the mean ± the sample standard "
    "deviation over the seeds, then the published figure in brackets. The published figures are for the "
    "full budget and the original images."
)


@dataclass(frozen=True)
class Line:
    """All finished runs of one row on one dataset."""

    row: str
    seeds: list[int]
    runs: list[figures.Figures]
    published: figures.Figures
    steps: list[str]
    conditions: list[str]

    def values(self, column: str) -> list[float]:
        return [run[column] for run in self.runs if column in run]

    def summary(self, column: str) -> tuple[float | None, float | None, float | None]:
        """Our mean, our deviation and the published figure, where they exist."""
        values = self.values(column)
        mean = statistics.fmean(values) if values else None
        return mean, statistics.stdev(values) if len(values) > 1 else None, self.published.get(column)

    def cell(self, column: str) -> str:
        values, published = self.values(column), self.published.get(column)
        text = figures.mean_and_deviation(values) if values else "-" if self.runs else "not run"
        return text + ("" if published is None else f" ({published:.2f})")


def _datasets(study: Study, name: str) -> list[str]:
    table = TABLES[name]
    extra = [other for other in table.other_datasets if any(study.finished(other, row) for row in table.rows)]
    return [*table.datasets, *extra]


def write_table(study: Study, name: str, illustrated: bool = False) -> Path:
    """Write NAME.md and NAME.csv from every finished run. Pictures take longer, and may read the data."""
    table, flags = TABLES[name], study.budget.describe()
    budget = f"**Reduced or changed budget:** `{flags}`" if flags else "**Full budget.**"
    paragraphs = [f"# {table.title}", budget, f"{_LEGEND} {table.remark}".strip()]
    page, sheet = _PAGE.place(study.out / f"{name}.md"), _SHEET.place(study.out / f"{name}.csv")
    with FileLock(study.out / ".tables.lock"):  # commands on several GPUs may share the folder
        lines = {d: [_line(study, d, row) for row in table.rows] for d in _datasets(study, name)}
        for dataset, found in lines.items():
            paragraphs += [f"## {dataset}", _as_markdown(found, table.columns)]
            paragraphs += map(_as_text, dict.fromkeys(text for line in found for text in line.conditions))
            paragraphs += illustrate(study, name, dataset) if illustrated else []
        write_atomically(sheet, _as_csv(lines, table.columns, flags).encode())
        write_atomically(page, ("\n\n".join(paragraphs) + "\n").encode())
    return page


def _as_csv(lines: Mapping[str, Sequence[Line]], columns: Sequence[str], flags: str) -> str:
    # Without the dashes, which a spreadsheet would take for a formula.
    budget = flags.replace("--set ", "").replace("--", "") or "full"
    records = [
        (
            dataset,
            line.row,
            column,
            *(None if value is None else round(value, 4) for value in line.summary(column)),
            len(line.values(column)),
            budget,
            " ".join([f"Seeds {_listed(line.seeds)}.", *line.conditions]) if line.runs else "not run",
        )
        for dataset, found in lines.items()
        for line in found
        for column in columns
    ]
    content = io.StringIO()
    write_csv(content, _CSV_HEADER, records)
    return content.getvalue()


def _line(study: Study, dataset: str, row: str) -> Line:
    folders = study.finished(dataset, row)
    steps, conditions = {}, {}
    for folder in folders.values():
        metrics, config = folder.read_metrics(), folder.read_config()
        steps[f"{metrics['steps']:,} × {config.recipe.batch_size}"] = True
        routing = f", {metrics['backend']} routing" if metrics["backend"] else ""
        conditions[f"{config.data.note} Tested on {metrics['images']:,} images."] = True
        conditions[f"Trained on {metrics['device']} in {metrics['precision']}{routing}."] = True
    runs = [figures.of_run(folder) for folder in folders.values()]
    return Line(row, list(folders), runs, figures.published(dataset, row), list(steps), list(conditions))


def _as_markdown(lines: Sequence[Line], columns: Sequence[str]) -> str:
    header = ["Row", "Model", "Seeds", "Steps × batch", *columns]
    rows = [
        [
            f"`{line.row}`",
            ROWS[line.row].description,
            _listed(line.seeds),
            _listed(line.steps),
            *map(line.cell, columns),
        ]
        for line in lines
    ]
    return formatting.table(header, rows, text_columns=4)


def _as_text(text: str) -> str:
    """A note on the data names the user's folders, which must not become markup."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))
