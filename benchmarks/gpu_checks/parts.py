"""One part of the check, and running it within a time limit."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

_SECONDS_TO_WIND_UP = 10
_LOG_TAIL = 25_000  # characters
# Faults that no exit status shows: a wrong result in a benchmark that was then stopped, and a training step
# that could not be compiled or captured.
_FAULT = r"^.*(?:differs from float64|Left out, as it cannot run here).*"


@dataclass(frozen=True)
class Part:
    name: str
    arguments: list[str]  # of Python, which is started in an empty folder
    share: float = 1  # the most that it may take of the stage's time, so that a hang leaves some for the rest
    optional: bool = False  # running out of time is then no fault
    least_accuracy: float | None = None  # of the training run that it leaves in "run"


def run_python(arguments: list[str], folder: Path, seconds: float) -> int | None:
    """The exit status, or None if it had to be stopped. Nothing that it started is left running."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "PYTHONUTF8": "1"}
    if paths := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    with (folder / "log").open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        # As Ctrl-C would, after which pytest reports what it has, and a hang shows where it was.
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_WIND_UP)
        return None
    finally:
        # A process that is stuck in the driver may never end.
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(_SECONDS_TO_WIND_UP)


def run_part(part: Part, folder: Path, seconds: float) -> tuple[str, str, str]:
    """Run a part in a new folder. Returns its status, a line about it, and Markdown for the report."""
    folder.mkdir(parents=True)
    exit_status = run_python(part.arguments, folder, seconds)
    log = re.sub(
        r"(?m)^.*\r", "", (folder / "log").read_bytes().decode(errors="replace")
    )  # less progress bars
    # A benchmark prints its tables at the end, but saves them as it goes.
    saved = "".join(file.read_text("utf-8") for file in folder.glob("*.md") if exit_status != 0)
    command = shlex.join(["python", *part.arguments])
    details = f"````\n$ {command}\n{log[-_LOG_TAIL:] if exit_status else log}{saved}\n````"
    last_line = log.strip().rpartition("\n")[2]
    if fault := re.search(_FAULT, log + saved, re.MULTILINE):
        return "failed", fault[0], details
    if exit_status is None:
        return "out of time", last_line, details
    if exit_status:
        # Not simply the last line, since torch follows a CUDA error with general advice.
        causes = [last_line, *re.findall(r"^[\w.]+Error: .*|^.*PROBLEM.*", log, re.MULTILINE)]
        return "failed", f"exit status {exit_status}: {causes[-1]}", details
    if part.least_accuracy is not None:
        metrics = json.loads((folder / "run/metrics.json").read_text("utf-8"))
        *_, accuracy = metrics["accuracy"].values()
        note = f"{accuracy:.2%} fine in {metrics['train_seconds']:.1f} s, backend: {metrics['backend']}"
        return "passed" if accuracy >= part.least_accuracy else "failed", note, details
    return "skipped" if re.match(r"\d+ skipped", last_line) else "passed", last_line, details
