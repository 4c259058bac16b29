import argparse
from pathlib import Path

from hcapsnet.cli import arguments as shared

HELP = "Write one self-contained HTML page about a run, or comparing several."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="Describe the runs in these folders."
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="Write to this file (default: RUN/report.html, or ./report.html for several runs).",
    )
    parser.add_argument("--device", help=shared.DEVICE_HELP)


def run(arguments: argparse.Namespace) -> int:
    from hcapsnet.report import write_report

    print(f"Wrote {write_report(arguments.runs, arguments.out, device=arguments.device)}")
    return 0
