import argparse
from pathlib import Path

from hcapsnet.errors import UsageError

HELP = "Export a trained model to ONNX."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: RUN/model.onnx")


def run(arguments: argparse.Namespace) -> int:
    from hcapsnet.runs.classifier import load
    from hcapsnet.runs.export import export_onnx
    from hcapsnet.runs.folder import RunFolder

    path = arguments.out or RunFolder(arguments.run).path / "model.onnx"
    if not path.parent.is_dir() and arguments.out:
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    export_onnx(load(arguments.run, "cpu"), path)
    print(f"Wrote {path}")
    return 0
