import argparse
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from hcapsnet.cli import arguments as shared
from hcapsnet.data import BUILT_IN
from hcapsnet.errors import UsageError, check_names
from hcapsnet.reproduce.catalogue import ROWS, TABLES

HELP = "Run the published experiments, and write tables of our figures beside the published ones."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "tables",
        nargs="*",
        metavar="TABLE",
        help=f"Make any of the tables {', '.join(TABLES)}. Without one, list their rows.",
    )
    add("--rows", type=_names, metavar="A,B", help="Train only these rows.")
    add("--datasets", type=_names, metavar="A,B", help="Train only on these datasets.")
    add(
        "--seeds",
        type=_names,
        default=["0", "1", "2"],
        metavar="S,T",
        help="Train a run for each of these seeds (default: 0,1,2).",
    )
    add(
        "--data-dir",
        action="append",
        default=[],
        metavar="NAME=DIR",
        help="Read a dataset's files from DIR. This may be repeated.",
    )
    add(
        "--out",
        type=Path,
        default=Path("results"),
        metavar="DIR",
        help="Write the tables and runs here (default: results).",
    )
    add(
        "--tables-only",
        action="store_true",
        help="Write the tables from the finished runs, without training.",
    )
    add("--quiet", action="store_true", help="Print one line for each run.")
    shared.add_device_arguments(parser, backend=None)
    add("--epochs", type=int, metavar="N", help="Train for N epochs (default: each recipe's number).")
    shared.add_settings_argument(parser)
    shared.add_data_arguments(parser, only=("train_limit", "test_limit", "val_fraction"))


def run(arguments: argparse.Namespace) -> int:
    if not arguments.tables:
        _list_tables()
        return 0
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UsageError("reproduce runs in one process; give each GPU its own --rows or --seeds instead")
    data_dirs = _data_dirs(arguments)
    cells, seeds = _chosen_cells(arguments, data_dirs), _seeds(arguments.seeds)
    settings = shared.settings(arguments) | ({} if arguments.epochs is None else {"epochs": arguments.epochs})
    limits = {name: value for name, value in shared.data_options(arguments).items() if name != "data_dir"}

    from hcapsnet.reproduce.study import Budget, Study, Trial
    from hcapsnet.reproduce.write import write_table

    budget = Budget(settings, limits)
    study = Study(arguments.out, budget, data_dirs, arguments.device, arguments.backend, arguments.quiet)
    # Seed by seed, so that a study cut short has every row.
    trials = [Trial(dataset, row, seed) for seed in seeds for dataset, row in cells]
    pending = [] if arguments.tables_only else study.pending(trials)
    failures = 0
    for number, trial in enumerate(pending, 1):
        for name in arguments.tables:
            write_table(study, name)
        print(f"Run {number} of {len(pending)}: {trial}", flush=True)
        try:
            study.run(trial)
        except UsageError as error:  # one run that diverges should not cost the others
            failures += 1
            print(f"hcapsnet: {trial} failed: {error}", file=sys.stderr)
        except KeyboardInterrupt as interruption:
            interruption.args = ("Stopped. The same command continues from the last checkpoint.",)
            raise
    for name in arguments.tables:
        write_table(study, name)  # the figures are safe before the pictures read any data
    for name in arguments.tables:
        page = write_table(study, name, illustrated=True)
        print(f"Wrote {page} and {page.with_suffix('.csv')}")
    return 1 if failures else 0


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))


def _seeds(texts: Sequence[str]) -> list[int]:
    if not all(map(str.isdecimal, texts)):
        raise UsageError(f"--seeds takes whole numbers such as 0,1,2, not {','.join(texts)!r}")
    return list(dict.fromkeys(map(int, texts)))


def _data_dirs(arguments: argparse.Namespace) -> dict[str, str]:
    folders = {}
    for assignment in arguments.data_dir:
        name, _, folder = assignment.partition("=")
        if name in BUILT_IN and folder:
            folders[name] = folder
        elif len(arguments.datasets or ()) == 1:
            folders[arguments.datasets[0]] = assignment
        else:
            raise UsageError(f"--data-dir takes NAME=DIR, such as cifar10=data/cifar, not {assignment!r}")
    return folders


def _chosen_cells(arguments: argparse.Namespace, data_dirs: Collection[str]) -> list[tuple[str, str]]:
    """(dataset, row) for everything that the command asks for."""
    check_names("table", arguments.tables, TABLES)
    tables = [TABLES[name] for name in arguments.tables]
    offered = [(table, dataset) for table in tables for dataset in (*table.datasets, *table.other_datasets)]
    check_names("row", arguments.rows or (), dict.fromkeys(row for table in tables for row in table.rows))
    check_names("dataset", arguments.datasets or (), dict.fromkeys(dataset for _, dataset in offered))
    # Marine-tree cannot be downloaded, so it is no default unless its folder is given.
    absent = {"marine-tree"}.difference(data_dirs)
    cells = [
        (dataset, row)
        for table, dataset in offered
        if dataset in (arguments.datasets or set(table.datasets) - absent)
        for row in table.rows
        if row in (arguments.rows or table.rows)
    ]
    if not cells:
        raise UsageError("none of these tables has those rows on those datasets")
    return list(dict.fromkeys(cells))


def _list_tables() -> None:
    for name, table in TABLES.items():
        print(f"{name}: {table.title}\n  datasets: {', '.join((*table.datasets, *table.other_datasets))}")
        print(*(f"  {row:<26}{ROWS[row].description}" for row in table.rows), sep="\n", end="\n\n")
