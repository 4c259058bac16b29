import argparse
import os

from hcapsnet.cli import arguments as shared
from hcapsnet.cli.output import metrics_table
from hcapsnet.data import BUILT_IN, DataOptions
from hcapsnet.models import DEFAULT_MODEL, MODELS

HELP = "Train a model, test it, and write a run folder."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        nargs="?",
        metavar="DATA",
        help=f"an image folder, a manifest (CSV or workbook), or {', '.join(BUILT_IN)}",
    )
    add("--model", metavar="NAME", help=f"{', '.join(MODELS)} (default: {DEFAULT_MODEL})")
    add(
        "--recipe",
        metavar="NAME",
        help="efficient (the default on a CPU), fast (on a GPU), fine-tune (for a backbone), quick or paper",
    )
    add("--epochs", type=int, metavar="N", help="instead of the recipe's")
    add("--backbone", metavar="NAME", help="a pretrained encoder: torchvision/NAME or timm/NAME")
    shared.add_settings_argument(parser)
    add("--seed", type=int, metavar="S", help="of weights, batches and augmentation (default: 0)")
    shared.add_device_arguments(parser, backend=None)
    add("--out", metavar="RUN", help="the run folder (default: a new one in runs/)")
    add(
        "--init-from",
        metavar="RUN",
        help="start from that run's settings and weights, on more images or classes",
    )
    add("--resume", action="store_true", help="continue from the run's last checkpoint")
    add("--overwrite", action="store_true", help="replace the run in that folder")
    add("--tensorboard", action="store_true", help="also log to RUN/tensorboard")
    add("--quiet", action="store_true", help="print the final table only")
    shared.add_data_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    shorthands = {name: getattr(arguments, name) for name in ("epochs", "backbone")}
    settings = shared.settings(arguments) | {k: value for k, value in shorthands.items() if value is not None}
    data_options = DataOptions(**shared.data_options(arguments))

    from hcapsnet.runs.folder import RunFolder
    from hcapsnet.training import TrainConfig, train

    folder = train(
        TrainConfig(
            data=arguments.data,
            data_options=data_options,
            model=arguments.model,
            recipe=arguments.recipe,
            settings=settings,
            seed=arguments.seed,
            device=arguments.device,
            backend=arguments.backend,
            out=arguments.out,
            resume=arguments.resume,
            overwrite=arguments.overwrite,
            tensorboard=arguments.tensorboard,
            quiet=arguments.quiet,
            init_from=arguments.init_from,
        )
    )
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or os.environ.get("RANK") == "0":
        metrics = RunFolder(folder).read_metrics()
        kept = metrics["kept_epoch"]
        best = f" Epoch {kept} is kept: later ones validated worse." * (kept < metrics["epochs"])
        print(
            f"\n{metrics_table(metrics)}\n\n"
            f"Trained for {metrics['train_seconds']:.1f} s.{best} Saved in {folder}"
        )
    return 0
