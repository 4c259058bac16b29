"""Plan the runs of some tables, and train those that have not finished."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from hcapsnet.data import DataOptions, load_dataset
from hcapsnet.errors import UsageError, check_names
from hcapsnet.models import model_class
from hcapsnet.recipe import Recipe
from hcapsnet.reproduce.catalogue import ROWS, Row
from hcapsnet.runs.devices import choose_device
from hcapsnet.runs.folder import METRICS, RunFolder
from hcapsnet.training import TrainConfig, train
from hcapsnet.training.config import with_defaults


class Trial(NamedTuple):
    dataset: str
    row: str
    seed: int

    def __str__(self) -> str:
        return f"{self.row} on {self.dataset}, seed {self.seed}"


@dataclass(frozen=True)
class Budget:
    """How the runs depart from the published recipes and data."""

    settings: Mapping[str, Any] = field(default_factory=dict)  # each for every model that has it
    data_options: Mapping[str, Any] = field(default_factory=dict)

    def describe(self) -> str:
        """The flags that ask for this budget; empty for the full one."""
        flags = [f"--set {name}={value}" for name, value in sorted(self.settings.items())]
        flags += [f"--{name.replace('_', '-')} {value}" for name, value in sorted(self.data_options.items())]
        return " ".join(flags)

    def folder_name(self) -> str:
        flags = self.describe()
        return f"budget-{hashlib.sha256(flags.encode()).hexdigest()[:8]}" if flags else "full"


@dataclass(frozen=True)
class Study:
    """Runs of one budget, kept in `out`. Runs of other budgets may lie beside them and are never mixed in."""

    out: Path
    budget: Budget = field(default_factory=Budget)
    data_dirs: Mapping[str, str] = field(default_factory=dict)
    device: str | None = None
    backend: str | None = None
    quiet: bool = False
    rows: Mapping[str, Row] = field(default_factory=lambda: ROWS)

    def folder(self, trial: Trial) -> RunFolder:
        return RunFolder(self._row_folder(trial.dataset, trial.row) / f"seed-{trial.seed}")

    def finished(self, dataset: str, row: str) -> dict[int, RunFolder]:
        """By seed, whichever command trained them."""
        runs = [path.parent for path in self._row_folder(dataset, row).glob(f"seed-*/{METRICS}")]
        seeds = filter(str.isdecimal, (run.name.removeprefix("seed-") for run in runs))
        return {seed: self.folder(Trial(dataset, row, seed)) for seed in sorted(map(int, seeds))}

    def data_options(self, dataset: str) -> DataOptions:
        # The DAG is another hierarchy over the same files.
        folder = self.data_dirs.get(dataset) or self.data_dirs.get(dataset.removesuffix("-dag"))
        return DataOptions(data_dir=folder, **self.budget.data_options)

    def request(self, trial: Trial) -> TrainConfig:
        row = self.rows[trial.row]
        shared = {k: value for k, value in self.budget.settings.items() if k in _setting_names([row])}
        if clashes := sorted(shared.keys() & row.settings.keys() - {"epochs"}):
            raise UsageError(f"{clashes[0]} defines the row {trial.row}; leave out that row or that setting")
        return TrainConfig(
            data=trial.dataset,
            data_options=self.data_options(trial.dataset),
            model=row.model,
            recipe=row.recipe_for(trial.dataset),
            settings=row.settings_for(trial.dataset) | shared,
            seed=trial.seed,
            device=self.device,
            backend=self.backend,
            out=self.folder(trial).path,
            resume=True,
            quiet=self.quiet,
        )

    def pending(self, trials: Sequence[Trial]) -> list[Trial]:
        """The trials left to train. Mistakes in any of them show now, and not hours into the others."""
        check_names("setting", self.budget.settings, _setting_names(self.rows[trial.row] for trial in trials))
        pending = [trial for trial in trials if not self.folder(trial).has(METRICS)]
        for trial in pending:
            with_defaults(self.request(trial), choose_device(self.device))
        for dataset in dict.fromkeys(trial.dataset for trial in pending):
            load_dataset(dataset, replace(self.data_options(dataset), train_limit=1, test_limit=1))
        return pending

    def run(self, trial: Trial) -> None:
        """Start or resume `trial`."""
        train(self.request(trial))

    def _row_folder(self, dataset: str, row: str) -> Path:
        return self.out / "runs" / self.budget.folder_name() / dataset / row


def _setting_names(rows: Iterable[Row]) -> list[str]:
    models = {model_class(row.model) for row in rows}
    return sorted({*Recipe.names(), *(name for model in models for name in model.architecture_class.names())})
