"""The `hcapsnet` command. Commands import torch only when they run, so that `--help` answers at once."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from hcapsnet.cli import doctor, evaluate, export, predict, report, reproduce, train
from hcapsnet.errors import UsageError, shortened
from hcapsnet.limits import is_out_of_memory

# Each module has HELP, add_arguments(parser) and run(arguments) -> exit status.
COMMANDS = {
    "train": train,
    "evaluate": evaluate,
    "predict": predict,
    "report": report,
    "reproduce": reproduce,
    "export": export,
    "doctor": doctor,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class _PrintVersion(argparse.Action):
    """Unlike argparse's own, it looks the version up only when asked, since that imports torch."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from hcapsnet import __version__

        print(f"hcapsnet {__version__}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="hcapsnet", description="Hierarchical image classification with capsule networks.")
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="Show the version number and exit.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.HELP, description=module.HELP, allow_abbrev=False)
        )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names that the terminal cannot encode
    try:
        arguments, unknown = parser.parse_known_args(argv)
        if unknown:  # left to argparse, this would point to the help that lists no flags
            commands.choices[arguments.command].error(f"unrecognised arguments: {' '.join(unknown)}")
        status = COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as in `hcapsnet predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UsageError, OSError) as error:
        print(f"hcapsnet: {shortened(str(error))}", file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        cause = shortened(" ".join(str(error).split()), 300)
        print(f"hcapsnet: out of memory ({cause}); free some, or try another --device", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Interrupted.", file=sys.stderr)
        return 128 + getattr(interruption, "signal_number", signal.SIGINT)
