import argparse
import json
import sys

from hcapsnet.cli import arguments as shared
from hcapsnet.runs.summary import metrics_table

HELP = "Measure a trained model on its test images, or on other labelled images."

_TABLE_OPTIONS = ("levels", "encoding", "sheet", "header_line", "missing", "empty_cells", "lineage_separator")
_PLACES = ("data_dir", "val_data", "test_data", "group_by")
_DATA_OPTIONS = (*_PLACES, *_TABLE_OPTIONS, "pixel_range", "test_limit", "skip_bad", "memory_gb", "literal")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="Use the trained model in this run folder.")
    parser.add_argument(
        "data",
        nargs="?",
        metavar="DATA",
        help="Score these labelled images (default: the run's own test images).",
    )
    parser.add_argument(
        "--moved",
        action="store_true",
        help="DATA is the run's own data in a new place, so its test split is used.",
    )
    parser.add_argument(
        "--allow-seen",
        action="store_true",
        help="Also score images that the run was trained or validated on.",
    )
    parser.add_argument(
        "--json", action="store_true", help="Print the results as JSON, in the form of metrics.json."
    )
    shared.add_device_arguments(parser)
    shared.add_data_arguments(parser, only=_DATA_OPTIONS)


def run(arguments: argparse.Namespace) -> int:
    from hcapsnet.runs.classifier import load

    classifier = load(arguments.run, arguments.device, backend=arguments.backend)
    metrics = classifier.evaluate(
        arguments.data,
        moved=arguments.moved,
        allow_seen=arguments.allow_seen,
        **shared.data_options(arguments),
    )
    if metrics["seen"]:
        seen = f"{metrics['seen']:,} of the {metrics['images']:,} images"
        print(f"Note: the run was trained or validated on {seen}, or on copies of them.", file=sys.stderr)
    print(json.dumps(metrics, indent=1) if arguments.json else metrics_table(metrics))
    return 0
