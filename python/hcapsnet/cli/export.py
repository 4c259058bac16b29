import argparse
from pathlib import Path

HELP = "Export a trained model to ONNX."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="Use the trained model in this run folder.")
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="Write to this file (default: RUN/model.onnx)."
    )


def run(arguments: argparse.Namespace) -> int:
    from hcapsnet.runs.classifier import load
    from hcapsnet.runs.export import export_onnx
    from hcapsnet.runs.folder import RunFolder
    from hcapsnet.runs.outputs import ONNX_MODEL

    classifier = load(arguments.run, "cpu")
    path = ONNX_MODEL.place(arguments.out or RunFolder(arguments.run).path)
    export_onnx(classifier, path)
    print(f"Wrote {path}")
    return 0
