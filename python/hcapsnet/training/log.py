"""What a run tells the user while it trains: messages, a progress bar and TensorBoard."""

import importlib.util
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hcapsnet.data.loading import skipped_lines
from hcapsnet.errors import UsageError
from hcapsnet.formatting import counted, percent
from hcapsnet.runs.devices import describe_device
from hcapsnet.training.events import EpochStarted, Event, StepDone
from hcapsnet.training.loop import Trainer


class Log:
    """Prints a run's progress unless `quiet`, and also sends it to TensorBoard if that is asked for."""

    def __init__(self, quiet: bool, tensorboard: bool) -> None:
        if tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise UsageError("--tensorboard needs another package: pip install tensorboard")
        self.quiet, self.tensorboard = quiet, tensorboard
        self._board: Any = None
        self._bar = tqdm(disable=True)

    def say(self, message: str) -> None:
        if not self.quiet:
            print(message, flush=True)

    def announce(self, trainer: Trainer, folder: Path, resuming: bool) -> None:
        """Say what is about to be trained, on what, and how."""
        config, dataset, recipe, processes = (
            trainer.config,
            trainer.dataset,
            trainer.recipe,
            trainer.processes,
        )
        splits = {"train": dataset.train, "val": dataset.val, "test": dataset.test}
        counts = ", ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
        levels = zip(config.hierarchy.level_names, config.hierarchy.sizes, strict=True)
        model = f"{config.model}, {trainer.model.parameter_count():,} parameters"
        backbone = getattr(config.architecture, "backbone", None)
        manner = [describe_device(processes.device), str(recipe.precision)]
        manner += ["compiled"] * trainer.step.compiled + ["CUDA graph"] * trainer.step.captured
        manner += [f"{processes.count} processes"] * (processes.count > 1)
        start = ", from the start: there was no checkpoint to resume" * resuming
        if trainer.has_begun:
            start = f", resumed at epoch {len(trainer.progress.history) + 1}, step {trainer.progress.step}"
        elif config.init_from:
            start = f", from the weights of {config.init_from}"
        lines = {
            "Data": f"{dataset.name}: {counts} images of {'×'.join(map(str, config.image_shape))}. "
            + dataset.note,
            "Levels": ", ".join(f"{name} ({size})" for name, size in levels),
            "Model": f"{model}, on the pretrained {backbone}" if backbone else model,
            "Recipe": f"{config.recipe_name}: {counted(recipe.epochs, 'epoch')}, batch {recipe.batch_size}, "
            f"seed {config.seed}, {'with' if recipe.flip else 'without'} flips",
            "Device": ", ".join(manner),
            "Routing": f"{getattr(config.architecture, 'routing', 'dynamic')} (backend: {code})"
            if (code := trainer.model.routing_path())
            else "none in this model",
            "Run": f"{folder}{start}",
        }
        if dataset.skipped:
            self.say(skipped_lines(dataset.skipped))
        self.say("\n".join(f"{label:<8} {text}".rstrip() for label, text in lines.items()))

    def follow(self, trainer: Trainer, events: Iterable[Event]) -> None:
        epochs = trainer.recipe.epochs
        for event in events:
            if isinstance(event, EpochStarted):
                self._bar = self._new_bar(f"Epoch {event.epoch}/{epochs}", event.steps_done, event.steps)
            elif isinstance(event, StepDone):
                if (loss := trainer.running_loss()) is not None:
                    self._bar.set_postfix_str(f"loss {loss:.4f}", refresh=False)
                self._bar.update()
            else:
                self._bar.close()
                self._epoch(event.record, epochs)

    def _new_bar(self, title: str, done: int, total: int) -> tqdm:
        pause = 0.1 if sys.stderr.isatty() else 10.0  # a log file keeps every redraw
        return tqdm(
            desc=title,
            initial=done,
            total=total,
            unit="step",
            leave=False,
            disable=self.quiet,
            mininterval=pause,
        )

    def open_tensorboard(self, folder: Path, epochs_done: int) -> None:
        if self.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # Purging hides the epochs that an earlier attempt logged after its last checkpoint.
            self._board = SummaryWriter(str(folder), purge_step=epochs_done + 1)

    def _epoch(self, record: Mapping[str, Any], epochs: int) -> None:
        parts = [f"Epoch {record['epoch']}/{epochs}", f"loss {record['loss']:.4f}"]
        for split in ("train", "val"):
            if accuracy := record[f"{split}_accuracy"]:
                parts.append(f"{split} {' / '.join(map(percent, accuracy.values()))}")
        self.say("   ".join([*parts, f"{record['seconds']:.1f} s"]))
        if self._board is None:
            return
        for name in ("loss", "learning_rate"):
            self._board.add_scalar(name, record[name], record["epoch"])
        for name in ("train_accuracy", "val_accuracy", "level_weights"):
            for level, value in (record[name] or {}).items():
                if value is not None:
                    self._board.add_scalar(f"{name}/{level}", value, record["epoch"])
        self._board.flush()

    def close(self) -> None:
        self._bar.close()
        if self._board is not None:
            self._board.close()
