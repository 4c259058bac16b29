"""Compare H-CapsNet's recipes over several seeds, and print a Markdown table.

    python benchmarks/training_recipes.py small
    python benchmarks/training_recipes.py full --cifar10 DIR --cifar100 DIR

`small` trains narrow networks briefly, and measures them on a hold-out of Fashion-MNIST's training set: it
is for choosing. `full` needs a GPU, trains the recipes as they ship, and measures them on the test sets.
"""

import argparse
import statistics
import tempfile
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from hcapsnet.data import DataOptions, Dataset, load_dataset
from hcapsnet.devices import choose_device, describe_device
from hcapsnet.runs.folder import RunFolder
from hcapsnet.training.config import TrainConfig, configure_new_run
from hcapsnet.training.log import Log
from hcapsnet.training.loop import Trainer
from hcapsnet.training.processes import Processes


class Row(NamedTuple):
    recipe: str
    settings: dict[str, Any]
    data: str = "fashion-mnist"


NARROW = {"width": 0.125}
SUITES = {
    "small": [
        Row("paper", NARROW),
        Row("quick", {}),
        Row("quick", {"init_std": 0.1}),
        Row("quick", {"init_std": None}),
        Row("quick", {"level_prior": "coarse"}),
        Row("quick", {"consistency_weight": 0.5}),
        Row("fast", NARROW | {"batch_size": 64}),
        Row("fast", NARROW | {"batch_size": 64, "consistency_weight": 0.5}),
    ],
    "full": [
        Row("fast", {"epochs": 8}),
        Row("fast", {}),
        Row("fast", {}, "cifar10"),
        Row("fast", {}, "cifar100"),
        Row("paper", {}),
        Row("paper", {}, "cifar10"),
    ],
}
COLUMNS = ["Coarse", "Medium", "Fine", "Consistent", "Exact", "Exact, path", "Training, s", "Start-up, s"]


def measure(row: Row, dataset: Dataset, seed: int, device: torch.device, small: bool) -> list[float]:
    settings = row.settings | ({"epochs": 1} if small else {})
    config = configure_new_run(TrainConfig(recipe=row.recipe, settings=settings, seed=seed), dataset, device)
    with tempfile.TemporaryDirectory() as folder:
        unwatched = replace(dataset, val=None)
        trainer = Trainer(config, unwatched, Processes(device), RunFolder(folder), Log(quiet=True))
        trainer.start()
        trainer.run()
    metrics = trainer.evaluate(dataset.val or dataset.test)
    argmax, path = (metrics["decodings"][name]["hierarchical"] for name in ("argmax", "path"))
    shares = [
        *metrics["accuracy"].values(),
        argmax["consistency"],
        argmax["exact_match"],
        path["exact_match"],
    ]
    seconds = sum(record["seconds"] for record in trainer.progress.history)
    return [*(100 * share for share in shares), seconds, trainer.preparation_seconds]


def mean_and_deviation(values: tuple[float, ...]) -> str:
    spread = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.2f}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--seeds", type=int, default=3, metavar="N")
    parser.add_argument("--rows", type=int, nargs="+", metavar="N", help="only these rows, counted from 1")
    parser.add_argument("--device")
    for name in ("fashion-mnist", "cifar10", "cifar100"):
        parser.add_argument(f"--{name}", dest=name, metavar="DIR", help="its --data-dir")
    arguments = parser.parse_args()

    device, small = choose_device(arguments.device), arguments.suite == "small"
    if device.type == "cuda":
        torch.cuda.set_device(device)
    rows = [
        row for n, row in enumerate(SUITES[arguments.suite], 1) if not arguments.rows or n in arguments.rows
    ]
    options = DataOptions(val_fraction=0.1, train_limit=12_000) if small else DataOptions()
    datasets = {
        name: load_dataset(name, replace(options, data_dir=getattr(arguments, name)))
        for name in sorted({row.data for row in rows})
    }
    print(f"{describe_device(device)}, torch {torch.__version__}, {arguments.seeds} seeds")
    for dataset in datasets.values():
        print(f"{dataset.name}: {dataset.note}")
    print(f"\n| Data | Recipe | {' | '.join(COLUMNS)} |\n|{' --- |' * (len(COLUMNS) + 2)}")
    for row in rows:
        results = [measure(row, datasets[row.data], seed, device, small) for seed in range(arguments.seeds)]
        name = " ".join([row.recipe, *(f"{key}={value}" for key, value in row.settings.items())])
        cells = map(mean_and_deviation, zip(*results, strict=True))
        print(f"| {row.data} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
