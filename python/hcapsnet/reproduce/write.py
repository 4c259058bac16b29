"""A table as Markdown and as CSV."""

import io
import re
import statistics
from collections.abc import Sequence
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


def write_table(study: Study, name: str, illustrated: bool = False) -> Path:
    """Write NAME.md and NAME.csv from every finished run. Pictures take longer, and may read the data."""
    table, flags = TABLES[name], study.budget.describe()
    page, sheet = _PAGE.place(study.out / f"{name}.md"), _SHEET.place(study.out / f"{name}.csv")
    budget = f"**Reduced or changed budget:** `{flags}`" if flags else "**Full budget.**"
    paragraphs, records = [f"# {table.title}", budget, f"{_LEGEND} {table.remark}".strip()], []
    with FileLock(study.out / ".tables.lock"):  # commands on several GPUs may share the folder
        extra = [d for d in table.other_datasets if any(study.finished(d, row) for row in table.rows)]
        for dataset in (*table.datasets, *extra):
            lines = [Line(study, dataset, row) for row in table.rows]
            header = ["Row", "Model", "Seeds", "Steps × batch", *table.columns]
            cells = [line.cells(table.columns) for line in lines]
            paragraphs += [f"## {dataset}", formatting.table(header, cells, text_columns=4)]
            paragraphs += map(_as_text, dict.fromkeys(text for line in lines for text in line.conditions))
            paragraphs += illustrate(study, name, dataset) if illustrated else []
            records += [line.record(column, flags) for line in lines for column in table.columns]
        write_csv(content := io.StringIO(), _CSV_HEADER, records)
        write_atomically(sheet, content.getvalue().encode())
        write_atomically(page, ("\n\n".join(paragraphs) + "\n").encode())
    return page


class Line:
    """All finished runs of one row on one dataset."""

    def __init__(self, study: Study, dataset: str, row: str) -> None:
        folders = study.finished(dataset, row)
        self.dataset, self.row, self.seeds = dataset, row, ", ".join(map(str, folders))
        self.runs = [figures.of_run(folder) for folder in folders.values()]
        self.published = figures.published().get((dataset, row), {})
        self.steps, self.conditions = {}, {}  # as ordered sets
        for folder in folders.values():
            metrics, config = folder.read_metrics(), folder.read_config()
            self.steps[f"{metrics['steps']:,} × {config.recipe.batch_size}"] = True
            routing = f", {metrics['backend']} routing" if metrics["backend"] else ""
            self.conditions[f"{config.data.note} Tested on {metrics['images']:,} images."] = True
            self.conditions[f"Trained on {metrics['device']} in {metrics['precision']}{routing}."] = True

    def cells(self, columns: Sequence[str]) -> list[str]:
        """The row of the Markdown table."""
        cells = [f"`{self.row}`", ROWS[self.row].description, self.seeds, ", ".join(self.steps)]
        for column in columns:
            values, published = self._values(column), self.published.get(column)
            ours = figures.mean_and_deviation(values) if values else "-" if self.runs else "not run"
            cells.append(ours if published is None else f"{ours} ({published:.2f})")
        return cells

    def record(self, column: str, flags: str) -> list[object]:
        """The row of the CSV file for one figure."""
        values = self._values(column)
        mean = round(statistics.fmean(values), 4) if values else None
        deviation = round(statistics.stdev(values), 4) if len(values) > 1 else None
        # Without the dashes, which a spreadsheet would take for a formula.
        budget = flags.replace("--set ", "").replace("--", "") or "full"
        conditions = " ".join([f"Seeds {self.seeds}.", *self.conditions]) if self.runs else "not run"
        return [
            self.dataset,
            self.row,
            column,
            mean,
            deviation,
            self.published.get(column),
            len(values),
            budget,
            conditions,
        ]

    def _values(self, column: str) -> list[float]:
        return [run[column] for run in self.runs if column in run]


def _as_text(text: str) -> str:
    """A note on the data names the user's folders, which must not become markup."""
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(text.split()))
