import argparse
import os
from dataclasses import fields
from typing import Any

from hcapsnet.cli import arguments as shared
from hcapsnet.data import BUILT_IN, DataOptions
from hcapsnet.models import DEFAULT_MODEL, MODELS
from hcapsnet.runs.summary import metrics_table

HELP = "Train a model, test it, and write a run folder."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        nargs="?",
        metavar="DATA",
        help=f"Train on an image folder, a manifest (CSV or workbook), or {', '.join(BUILT_IN)}.",
    )
    add("--model", metavar="NAME", help=f"Train one of {', '.join(MODELS)} (default: {DEFAULT_MODEL}).")
    add(
        "--recipe",
        metavar="NAME",
        help="Train by the recipe quick, paper, efficient (the default on a CPU), fast (the default on a "
        "GPU) or fine-tune (the default with --backbone).",
    )
    add("--epochs", type=int, metavar="N", help="Train for N epochs (default: the recipe's number).")
    add("--backbone", metavar="NAME", help="Use a pretrained encoder, timm/NAME or torchvision/NAME.")
    shared.add_settings_argument(parser)
    add(
        "--seed",
        type=int,
        metavar="S",
        help="Set the random seed for the weights, the batch order and augmentation (default: 0).",
    )
    shared.add_device_arguments(parser, backend=None)
    add("--out", metavar="RUN", help="Write the run to this folder (default: a new one in runs/).")
    add(
        "--init-from",
        metavar="RUN",
        help="Start from that run's settings and weights, to add images or classes.",
    )
    add("--resume", action="store_true", help="Continue from the run's last checkpoint.")
    add("--overwrite", action="store_true", help="Replace the run that the folder already holds.")
    add("--tensorboard", action="store_true", help="Also write TensorBoard logs to RUN/tensorboard.")
    add("--quiet", action="store_true", help="Print only the final results.")
    shared.add_data_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    shorthands = {name: getattr(arguments, name) for name in ("epochs", "backbone")}
    settings = shared.settings(arguments) | {k: value for k, value in shorthands.items() if value is not None}
    parts = {"settings": settings, "data_options": DataOptions(**shared.data_options(arguments))}

    from hcapsnet.runs.folder import RunFolder
    from hcapsnet.training import TrainConfig, train

    given: dict[str, Any] = vars(arguments) | parts
    folder = train(TrainConfig(**{field.name: given[field.name] for field in fields(TrainConfig)}))
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or os.environ.get("RANK") == "0":
        metrics = RunFolder(folder).read_metrics()
        print(f"\n{metrics_table(metrics)}\n")
        if (kept := metrics["kept_epoch"]) < metrics["epochs"]:
            print(
                f"These are the results of epoch {kept}, since later ones did worse on the validation images."
            )
        print(f"Trained for {metrics['train_seconds']:.1f} s. Saved in {folder}")
    return 0
