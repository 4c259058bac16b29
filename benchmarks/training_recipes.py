"""Compare H-CapsNet's recipes at small scale over several seeds, and print a Markdown table.

Narrow networks train for one epoch, and are measured on a hold-out of Fashion-MNIST's training set: this is
for choosing settings. `hcapsnet reproduce recipes` runs the recipes in full, on the test sets.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch

from hcapsnet import load
from hcapsnet.data import load_dataset
from hcapsnet.formatting import table
from hcapsnet.reproduce import figures
from hcapsnet.reproduce.catalogue import Row
from hcapsnet.reproduce.study import Budget, Study, Trial
from hcapsnet.runs.devices import choose_device, describe_device
from hcapsnet.runs.evaluation import score_split, summarise

DATASET = "fashion-mnist"
BUDGET = Budget({"epochs": 1}, {"val_fraction": 0.1, "train_limit": 12_000})
COLUMNS = {
    "Coarse": "coarse accuracy",
    "Medium": "medium accuracy",
    "Fine": "fine accuracy",
    "Consistent": "consistency",
    "Exact match": "exact match",
    "Exact match, best path": "path exact match",
}


def variant(recipe: str, **settings: Any) -> Row:
    name = " ".join([recipe, *(f"{key}={value}" for key, value in settings.items())])
    return Row(name, recipe=recipe, settings=settings)


ROWS = [
    variant("paper", width=0.125),
    variant("quick"),
    variant("quick", init_std=0.1),
    variant("quick", init_std=None),
    variant("quick", level_prior="coarse"),
    variant("quick", consistency_weight=0.5),
]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=3, metavar="N")
    parser.add_argument("--rows", type=int, nargs="+", metavar="N", help="only these rows, counted from 1")
    parser.add_argument("--device")
    parser.add_argument("--data-dir", metavar="DIR", help="Fashion-MNIST's files")
    arguments = parser.parse_args()

    device = choose_device(arguments.device)
    rows = {str(n): row for n, row in enumerate(ROWS, 1) if not arguments.rows or n in arguments.rows}
    lines = []
    with tempfile.TemporaryDirectory() as out:
        study = Study(Path(out), BUDGET, {DATASET: arguments.data_dir}, str(device), quiet=True, rows=rows)
        dataset = load_dataset(DATASET, study.data_options(DATASET))
        assert dataset.val is not None
        print(
            f"{describe_device(device)}, torch {torch.__version__}, {arguments.seeds} seeds. {dataset.note}"
        )
        for name, row in rows.items():
            print(f"Training {row.description}", flush=True)
            runs = []
            for trial in (Trial(DATASET, name, seed) for seed in range(arguments.seeds)):
                study.run(trial)
                scores = score_split(load(study.folder(trial).path, device).model, dataset.val)
                runs.append(figures.of_metrics(summarise(dataset.hierarchy, scores, dataset.val.labels)))
            cells = (figures.mean_and_deviation([run[key] for run in runs]) for key in COLUMNS.values())
            lines.append([f"`{row.description}`", *cells])
    print(f"\n{table(['Recipe', *COLUMNS], lines)}")


if __name__ == "__main__":
    main()
