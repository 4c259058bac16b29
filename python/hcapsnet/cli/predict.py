import argparse
import json
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from hcapsnet.cli import arguments as shared
from hcapsnet.data import find_images, load_images
from hcapsnet.errors import UsageError
from hcapsnet.tables.writing import write_csv

if TYPE_CHECKING:
    from hcapsnet.runs.classifier import Classifier, Prediction
    from hcapsnet.runs.inputs import Images

HELP = "Classify images with a trained model."

_FILES_AT_ONCE = 256
_SUFFIXES = {"classes": "", "scores": "_score", "probabilities": "_probability"}  # of the CSV's columns

Record = dict[str, Any]  # one answer, as --json prints it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="Use the trained model in this run folder.")
    add(
        "images",
        nargs="+",
        metavar="IMAGE_OR_FOLDER",
        help="Classify these files, or all images in these folders at any depth.",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print the answers as a JSON list.")
    form.add_argument("--csv", action="store_true", help="Print the answers as a CSV table.")
    add(
        "--only",
        metavar="NAME",
        help="Answer within the branch of this class, which all the images belong to.",
    )
    add("--min-score", type=float, metavar="S", help="Stop at the deepest level that scores at least S.")
    add(
        "--min-probability",
        type=float,
        metavar="P",
        help="Stop at the deepest level whose probability is at least P.",
    )
    add("--top", type=int, metavar="K", help="Give the K best paths for each image.")
    add(
        "--decoding",
        choices=("path", "argmax"),
        default="path",
        help="Answer with the best valid path (the default), or with each level's best class on its own.",
    )
    shared.add_device_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Unreadable files are named on stderr and give status 1; the others are still classified."""
    paths = find_images(arguments.images)

    from hcapsnet.runs.classifier import load

    classifier = load(arguments.run, arguments.device, backend=arguments.backend)
    _classify(classifier, [], arguments)  # refuses bad options before anything is printed
    unreadable: list[Path] = []
    records = _records(classifier, paths, arguments, unreadable)
    if arguments.json:
        _print_json(records)
    elif arguments.csv:
        _print_csv(records, classifier, ranked=arguments.top is not None)
    else:
        for record in records:
            print(f"{record['image']}: {' > '.join(_steps(record)) or 'unsure at every level'}")
    return 1 if unreadable else 0


def _classify(
    classifier: "Classifier", pixels: "Images", arguments: argparse.Namespace
) -> "list[list[Prediction]]":
    limits = {"min_score": arguments.min_score, "min_probability": arguments.min_probability}
    if arguments.top is None:
        return [
            [best]
            for best in classifier.predict(pixels, decoding=arguments.decoding, only=arguments.only, **limits)
        ]
    if arguments.decoding != "path" or set(limits.values()) != {None}:
        raise UsageError("--top gives whole paths, so it takes no minimum and no other --decoding")
    return classifier.best_paths(pixels, arguments.top, only=arguments.only)


def _records(
    classifier: "Classifier", paths: Sequence[Path], arguments: argparse.Namespace, unreadable: list[Path]
) -> Iterator[Record]:
    # On a terminal the answers show the progress, and a bar would cut through them.
    hidden = sys.stdout.isatty() or len(paths) <= _FILES_AT_ONCE
    with tqdm(total=len(paths), unit="image", leave=False, disable=hidden) as progress:
        for start in range(0, len(paths), _FILES_AT_ONCE):
            chunk = paths[start : start + _FILES_AT_ONCE]
            pixels, failures = load_images(
                chunk, classifier.config.image_shape, classifier.config.data.options
            )
            for path, why in failures.items():
                progress.write(f"hcapsnet: cannot read {path}: {why}", file=sys.stderr)
            unreadable += failures
            readable = (path for path in chunk if path not in failures)
            for path, answers in zip(readable, _classify(classifier, pixels, arguments), strict=True):
                for rank, answer in enumerate(answers, 1):
                    record: Record = {"image": str(path), "classes": answer.classes, "scores": answer.scores}
                    if answer.probabilities is not None:
                        record["probabilities"] = answer.probabilities
                    yield record if arguments.top is None else record | {"rank": rank}
            sys.stdout.flush()
            progress.update(len(chunk))


def _print_json(records: Iterable[Record]) -> None:
    """The list is closed after Ctrl-C too, so the answers so far can be read."""
    sys.stdout.write("[")
    try:
        for number, record in enumerate(records):
            sys.stdout.write((",\n" if number else "\n") + textwrap.indent(json.dumps(record, indent=1), " "))
    finally:
        print("\n]")


def _print_csv(records: Iterable[Record], classifier: "Classifier", ranked: bool) -> None:
    levels = classifier.hierarchy.level_names
    columns = [(key, level) for level in levels for key in ("classes", "scores")]
    columns += [("probabilities", level) for level in levels if classifier.temperature]

    def row(record: Record) -> list[object]:
        cells = (record[key].get(level, "") for key, level in columns)
        rounded = (round(cell, 4) if isinstance(cell, float) else cell for cell in cells)
        return [record["image"], *rounded, *([record["rank"]] if ranked else [])]

    header = ["image", *(level + _SUFFIXES[key] for key, level in columns), *["rank"] * ranked]
    write_csv(sys.stdout, header, map(row, records))


def _steps(record: Record) -> Iterator[str]:
    for level, name in record["classes"].items():
        likely = f", {record['probabilities'][level]:.0%}" if "probabilities" in record else ""
        yield f"{name} ({record['scores'][level]:.2f}{likely})"
