"""A whole run: from a request to a folder with a trained model and its metrics."""

import itertools
import os
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hcapsnet import limits
from hcapsnet.errors import UsageError
from hcapsnet.runs.config import RunConfig
from hcapsnet.runs.devices import choose_device, describe_device
from hcapsnet.runs.folder import HISTORY, METRICS, TENSORBOARD, RunFolder
from hcapsnet.training.config import TrainConfig
from hcapsnet.training.log import Log
from hcapsnet.training.loop import Trainer
from hcapsnet.training.processes import Processes, join_processes
from hcapsnet.training.saving import Saver
from hcapsnet.training.starts import new_run, resumed_run, warm_start


def train(request: TrainConfig) -> Path:
    """Train a model, test it, and write its run folder. Resuming a finished run changes nothing.

    Args:
        request: what to train, as in `TrainConfig("photos/", recipe="quick")`.

    Returns:
        The run folder, which `hcapsnet.load` opens.
    """
    device = choose_device(request.device)
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"training runs on cpu or cuda, not {device.type}")
    with ExitStack() as cleanup:
        processes = cleanup.enter_context(join_processes(device))
        cleanup.enter_context(torch.random.fork_rng([processes.device] if device.type == "cuda" else []))
        log = Log(request.quiet or not processes.is_main, request.tensorboard)
        cleanup.callback(log.close)
        try:
            return _train(request, processes, log, cleanup).path
        except (MemoryError, RuntimeError) as error:
            if not limits.is_out_of_memory(error):
                raise
            raise UsageError(
                f"out of memory while training on {processes.device}; "
                "try a smaller --set batch_size=N, --image-size, --set width=X or --test-limit"
            ) from error


def _train(request: TrainConfig, processes: Processes, log: Log, cleanup: ExitStack) -> RunFolder:
    # Only the main process touches the folder, so machines need not share a file system.
    folder = processes.on_main(lambda: _choose_folder(request))
    stored = processes.on_main(lambda: _stored_config(request, folder))
    if stored:
        processes.on_main(lambda: _lock(folder, cleanup))
        trainer = resumed_run(request, stored, folder, processes)
        if trainer.config == stored and processes.on_main(lambda: folder.has(METRICS)):
            log.say(f"{folder.path} has already finished.")
            return folder
    else:
        trainer = warm_start(request, processes) if request.init_from else new_run(request, processes)
        # Only now, when the request has proved good, is anything created or removed.
        processes.on_main(lambda: _claim(request, folder, cleanup))

    processes.on_main(lambda: _open(folder, trainer, log))
    saver = Saver(trainer, folder)
    if trainer.config.init_from or trainer.has_begun:
        saver.save()  # or the inherited weights, the data's new place or the added epochs could be forgotten
    log.announce(trainer, folder.path, request.resume)
    with closing(saver.fit()) as events:
        log.follow(trainer, events)
    metrics = {**trainer.test(), **_circumstances(trainer)}
    processes.on_main(lambda: folder.write_metrics(metrics))
    return folder


def _lock(folder: RunFolder, cleanup: ExitStack) -> None:
    """It returns nothing, since a lock cannot be sent to the other processes."""
    cleanup.enter_context(folder.locked())


def _claim(request: TrainConfig, folder: RunFolder, cleanup: ExitStack) -> None:
    _lock(folder, cleanup)
    _stored_config(replace(request, resume=False), folder)  # a run may have appeared meanwhile
    folder.clear()


def _open(folder: RunFolder, trainer: Trainer, log: Log) -> None:
    """Make the folder describe the run as it is about to go on."""
    if trainer.has_begun and not trainer.finished:
        folder.remove_derived_files()
    (folder.path / METRICS).unlink(missing_ok=True)
    folder.write_config(trainer.config)
    folder.write_history(trainer.progress.history)
    log.open_tensorboard(folder.path / TENSORBOARD, len(trainer.progress.history))


def _choose_folder(request: TrainConfig) -> RunFolder:
    """`out`, or else the first free of runs/DATA, runs/DATA-2, ...; the last taken if resuming."""
    if request.out is not None:
        return RunFolder(request.out)
    if request.data is None:
        raise UsageError("name the data to train on, or continue a run with --resume --out RUN")
    if request.resume and (run := RunFolder(request.data)).has(HISTORY):
        raise UsageError(f"{run.path} is a run folder; continue it with: {run.resume_command()}")
    source = Path(os.path.abspath(request.data))
    name = source.stem if source.is_file() else source.name
    taken = None
    for number in itertools.count(1):
        folder = RunFolder(Path("runs", name if number == 1 else f"{name}-{number}"))
        if request.overwrite or not folder.holds_a_run():
            break
        taken = folder
    return taken if request.resume and taken else folder


def _stored_config(request: TrainConfig, folder: RunFolder) -> RunConfig | None:
    """The configuration of the run to resume, or None if a new one is to start."""
    if request.resume and folder.holds_a_run():
        return folder.read_config()
    if request.init_from and os.path.realpath(folder.path) == os.path.realpath(request.init_from):
        raise UsageError("--init-from would be overwritten by the new run; choose another --out")
    folder.check_writable()
    if folder.holds_a_run():
        folder.check_replaceable()
        if not request.overwrite:
            raise UsageError(
                f"{folder.path} already holds a run; pass --resume, --overwrite or another --out"
            )
    return None


def _circumstances(trainer: Trainer) -> dict[str, Any]:
    history = trainer.progress.history
    return {
        "skipped": list(trainer.dataset.skipped),
        "backend": trainer.model.routing_path(),
        "device": describe_device(trainer.processes.device),
        "processes": trainer.processes.count,
        "precision": trainer.recipe.precision,
        "compiled": trainer.step.compiled,
        "cuda_graph": trainer.step.captured,
        "torch": str(torch.__version__),
        "parameters": trainer.model.parameter_count(),
        "epochs": len(history),
        "steps": len(history) * trainer.batches.steps,
        "train_seconds": sum(record["seconds"] for record in history),
        "preparation_seconds": trainer.preparation_seconds,
    }
