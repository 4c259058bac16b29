"""A whole run: from a request to a folder with a trained model and its metrics."""

import itertools
import os
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hcapsnet import limits
from hcapsnet.data import Dataset, load_dataset
from hcapsnet.data.loading import skipped_lines
from hcapsnet.errors import UsageError
from hcapsnet.formatting import counted
from hcapsnet.runs.classifier import Classifier, load
from hcapsnet.runs.config import RunConfig
from hcapsnet.runs.devices import check_backend, choose_device, describe_device
from hcapsnet.runs.folder import CHECKPOINT, HISTORY, METRICS, TENSORBOARD, RunFolder
from hcapsnet.runs.held_out import reload_dataset
from hcapsnet.runs.schema import CheckpointToResume
from hcapsnet.training.config import (
    TrainConfig,
    check_new_run,
    configure_new_run,
    configure_resumed_run,
    with_defaults,
)
from hcapsnet.training.log import Log, check_tensorboard
from hcapsnet.training.loop import Trainer
from hcapsnet.training.memory import SMALLER_STEP, check_request, check_run
from hcapsnet.training.processes import Processes, join_processes
from hcapsnet.training.same_inputs import agree_on
from hcapsnet.training.saving import Saver
from hcapsnet.training.warm_start import following, inherit


def train(request: TrainConfig) -> Path:
    """Train, test, and return the run folder. Resuming a finished run changes nothing."""
    device = choose_device(request.device)
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"training runs on cpu or cuda, not {device.type}")
    if request.tensorboard:
        check_tensorboard()
    with ExitStack() as cleanup:
        processes = cleanup.enter_context(join_processes(device))
        cleanup.enter_context(torch.random.fork_rng([processes.device] if device.type == "cuda" else []))
        log = Log(quiet=request.quiet or not processes.is_main)
        cleanup.callback(log.close)
        try:
            return _train(request, processes, log, cleanup).path
        except (MemoryError, RuntimeError) as error:
            if not limits.is_out_of_memory(error):
                raise
            raise UsageError(f"out of memory while training on {processes.device}; {SMALLER_STEP}") from error


def _train(request: TrainConfig, processes: Processes, log: Log, cleanup: ExitStack) -> RunFolder:
    # Only the main process touches the folder, so machines need not share a file system.
    folder = processes.on_main(lambda: _choose_folder(request))
    stored = processes.on_main(lambda: _stored_config(request, folder))
    earlier = None
    if request.init_from is not None and stored is None:
        earlier = processes.on_each(partial(load, request.init_from, "cpu"))
        request = following(request, earlier.config, folder)
    config, dataset = processes.on_each(lambda: _configure(request, stored, earlier, processes))
    config = agree_on(config, dataset, processes)
    if config == stored and processes.on_main(lambda: folder.has(METRICS)):
        log.say(f"{folder.path} has already finished.")
        return folder

    processes.on_each(lambda: check_run(config, processes))  # with the images in memory, and on resuming
    trainer = Trainer(config, dataset, processes)
    saver = Saver(trainer, folder)
    if stored is not None:
        processes.on_main(lambda: cleanup.enter_context(folder.locked()))
    checkpoint = processes.on_main(
        lambda: (
            folder.read_checkpoint(needing=CheckpointToResume)[1]
            if stored and folder.has(CHECKPOINT)
            else None
        )
    )
    begun = checkpoint is not None
    if earlier is not None:
        inherit(trainer.model, earlier.model)
    elif checkpoint is None:
        if config.init_from:
            raise UsageError(
                f"{folder.path} stopped before it had any weights; start it again with --overwrite"
            )
        trainer.start()
    else:
        try:
            trainer.restore(checkpoint)
        except (AttributeError, RuntimeError, TypeError) as error:
            if limits.is_out_of_memory(error):
                raise
            raise folder.damaged(CHECKPOINT, f"its tensors do not fit its configuration: {error}") from error
    del checkpoint  # it maps a file whose disk space the next checkpoint should free

    def claim() -> None:
        """Only now, when the request has proved good, is anything created or removed."""
        if stored is None:
            cleanup.enter_context(folder.locked())
            _stored_config(replace(request, resume=False), folder)  # a run may have appeared meanwhile
            folder.clear()
        elif not trainer.finished:
            folder.remove_derived_files()
        (folder.path / METRICS).unlink(missing_ok=True)
        folder.write_config(config)
        folder.write_history(trainer.progress.history)
        if request.tensorboard:
            log.open_tensorboard(folder.path / TENSORBOARD, len(trainer.progress.history))

    processes.on_main(claim)
    if earlier is not None or (begun and config != stored):
        saver.save()  # or the inherited weights, the data's new place or the added epochs could be forgotten
    _announce(trainer, folder, request.resume, log)
    with closing(saver.fit()) as events:
        log.follow(trainer, events)
    metrics = {**trainer.test(), **_circumstances(trainer)}
    processes.on_main(lambda: folder.write_metrics(metrics))
    return folder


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
    folder.check_writable()
    if folder.holds_a_run():
        folder.check_replaceable()
        if not request.overwrite:
            raise UsageError(
                f"{folder.path} already holds a run; pass --resume, --overwrite or another --out"
            )
    return None


def _configure(
    request: TrainConfig, stored: RunConfig | None, earlier: Classifier | None, processes: Processes
) -> tuple[RunConfig, Dataset]:
    device = processes.device
    if stored is None:
        if request.data is None:
            raise UsageError(f"{request.out} holds no run to resume; name the data to start one")
        check_new_run(request)
        check_backend(device, request.backend or "auto")
        data, request = request.data, with_defaults(request, device)
        dataset = load_dataset(data, request.data_options, check=partial(check_request, request, processes))
        if earlier is not None:
            dataset = dataset.after(earlier.image_record)
        return configure_new_run(request, dataset, device), dataset
    config = configure_resumed_run(request, stored)
    check_backend(device, config.backend)
    if request.data is None and config.data.is_gone():
        raise UsageError(
            f"the run's data is no longer at {config.data.source}; name its new place before --resume"
        )
    return reload_dataset(config, request.data or config.data.source)


def _announce(trainer: Trainer, folder: RunFolder, resuming: bool, log: Log) -> None:
    config, dataset, recipe, processes = trainer.config, trainer.dataset, trainer.recipe, trainer.processes
    if dataset.skipped:
        log.say(skipped_lines(dataset.skipped))
    splits = {"train": dataset.train, "val": dataset.val, "test": dataset.test}
    counts = ", ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
    levels = zip(config.hierarchy.level_names, config.hierarchy.sizes, strict=True)
    parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
    backbone = getattr(config.architecture, "backbone", None)
    manner = [describe_device(processes.device), str(recipe.precision)]
    manner += ["compiled"] * trainer.step.compiled + ["CUDA graph"] * trainer.step.captured
    manner += [f"{processes.count} processes"] * (processes.count > 1)
    where, progress = str(folder.path), trainer.progress
    if progress.history or progress.step:
        where += f", resumed at epoch {len(progress.history) + 1}, step {progress.step}"
    elif config.init_from:
        where += f", from the weights of {config.init_from}"
    elif resuming:
        where += ", from the start: there was no checkpoint to resume"
    for label, text in (
        (
            "Data",
            f"{dataset.name}: {counts} images of {'×'.join(map(str, config.image_shape))}. {dataset.note}",
        ),
        ("Levels", ", ".join(f"{name} ({size})" for name, size in levels)),
        (
            "Model",
            f"{config.model}, {parameters:,} parameters"
            + (f", on the pretrained {backbone}" if backbone else ""),
        ),
        (
            "Recipe",
            f"{config.recipe_name}: {counted(recipe.epochs, 'epoch')}, batch {recipe.batch_size}, "
            f"seed {config.seed}",
        ),
        ("Device", ", ".join(manner)),
        ("Routing", trainer.model.routing_path() or "none in this model"),
        ("Run", where),
    ):
        log.say(f"{label:<8} {text}".rstrip())


def _circumstances(trainer: Trainer) -> dict[str, Any]:
    history = trainer.progress.history
    return {
        "backend": trainer.model.routing_path(),
        "device": describe_device(trainer.processes.device),
        "processes": trainer.processes.count,
        "precision": trainer.recipe.precision,
        "compiled": trainer.step.compiled,
        "cuda_graph": trainer.step.captured,
        "torch": str(torch.__version__),
        "parameters": sum(parameter.numel() for parameter in trainer.model.parameters()),
        "epochs": len(history),
        "steps": len(history) * trainer.batches.steps,
        "train_seconds": sum(record["seconds"] for record in history),
        "preparation_seconds": trainer.preparation_seconds,
    }
