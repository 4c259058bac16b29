"""The loop over epochs: steps, validation and checkpoints."""

import math
import signal
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import nn

from hcapsnet.data import Dataset, Split
from hcapsnet.errors import UsageError
from hcapsnet.runs.config import RunConfig
from hcapsnet.runs.evaluation import score_split, summarise
from hcapsnet.runs.folder import CHECKPOINT, RunFolder
from hcapsnet.training.batches import Batches, pixel_statistics
from hcapsnet.training.config import fit_to_device
from hcapsnet.training.log import Log
from hcapsnet.training.processes import Processes
from hcapsnet.training.step import Totals, TrainingStep
from hcapsnet.training.stopping import Interrupted, StopRequest

# Seconds between checkpoints within an epoch. On a GPU each is the one synchronisation in its stretch.
_CHECKPOINT_INTERVAL = {"cpu": 20.0, "cuda": 600.0}
# A checkpoint that takes longer than this many seconds is made rare enough to cost about 5% of the time.
_CHEAP_CHECKPOINT = 0.2
_STEPS_BETWEEN_POLLS = {"cpu": 1, "cuda": 16}
_BATCH_NORM_BATCHES = 16


@dataclass
class Progress:
    step: int = 0  # within the current epoch
    epoch_seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)  # a record for each finished epoch


class Trainer:
    def __init__(
        self, config: RunConfig, dataset: Dataset, processes: Processes, folder: RunFolder, log: Log
    ) -> None:
        if config.recipe.batch_size % processes.count or config.recipe.batch_size < 2 * processes.count:
            raise UsageError(
                f"a batch of {config.recipe.batch_size} does not divide among {processes.count} processes "
                "in equal shares of two or more; choose another with --set batch_size=N"
            )
        self.config, self.dataset, self.processes = config, dataset, processes
        self.folder, self.log = folder, log
        device = processes.device
        self.recipe = fit_to_device(config.recipe, device, len(dataset.train))
        self.model = config.build_model(device, config.backend)
        self.step = TrainingStep(self.model, self.recipe, processes)
        self.batches = Batches(dataset.train, config.hierarchy, self.recipe, config.seed, processes)
        self.val = dataset.val.to(device) if dataset.val else None
        self.progress = Progress()
        self.preparation_seconds = 0.0  # compiling and capturing
        self._saved_at, self._save_seconds = time.monotonic(), 0.0

    def start(self) -> None:
        mean, deviation = pixel_statistics(self.dataset.train)
        self.model.pixel_mean.fill_(mean)
        self.model.pixel_std.fill_(deviation)
        self.model.start_run(self.dataset.train.labels)

    def restore(self, stored: Mapping[str, Any]) -> None:
        self.progress = Progress(**stored["progress"])
        begun = len(self.progress.history) + bool(self.progress.step)
        if self.recipe.epochs < begun:
            raise UsageError(f"cannot resume with {self.recipe.epochs} epochs: the run has reached {begun}")
        self.model.load_state_dict(stored["model"])
        self.step.optimizer.restore(stored["optimizer"])
        if self.processes.is_main:  # the stored totals are the sum over all processes
            self.step.totals.copy_(stored["totals"])

    def run(self) -> None:
        try:
            with StopRequest() as stop:
                while len(self.progress.history) < self.recipe.epochs:
                    self._finish_epoch(self.train_epoch(stop))
                    last = len(self.progress.history) == self.recipe.epochs
                    self._poll(stop, save=last or self._checkpoint_is_due(0.0))
        except torch.OutOfMemoryError as error:
            raise UsageError(
                f"{self.processes.device} ran out of memory with a batch of {self.recipe.batch_size}; "
                "try a new run with a smaller --set batch_size=N or --image-size"
            ) from error
        finally:
            self.step.release()

    def evaluate(self, split: Split) -> dict[str, Any]:
        """The metrics on `split`. Each process scores a share, and all get the same result."""
        processes = self.processes
        processes.share_buffers(self.model)
        share = torch.arange(len(split)).tensor_split(processes.count)[processes.rank]
        shares = processes.gather(score_split(self.model, split, share))
        scores = [torch.cat(level) for level in zip(*shares, strict=True)]
        return summarise(self.config.hierarchy, scores, split.labels)

    def train_epoch(self, stop: StopRequest) -> Totals:
        progress, epoch, kind = self.progress, len(self.progress.history), self.processes.device.type
        self.model.train()
        self.model.start_epoch(epoch, self.recipe.epochs)
        started = time.monotonic()
        self.step.prepare()
        self.preparation_seconds += time.monotonic() - started

        started = time.monotonic() - progress.epoch_seconds
        with self.log.bar(
            f"Epoch {epoch + 1}/{self.recipe.epochs}", progress.step, self.batches.steps
        ) as bar:
            for batch in self.batches.epoch(epoch, progress.step):
                self.step(batch)
                progress.step += 1
                bar.update()
                if progress.step % _STEPS_BETWEEN_POLLS[kind] == 0:
                    # Only on a CPU can the loss be read without waiting.
                    loss = Totals.from_tensor(self.step.totals).loss if kind == "cpu" else 0.0
                    bar.set_postfix_str(f"loss {loss:.4f}" if loss else "", refresh=False)
                    progress.epoch_seconds = time.monotonic() - started
                    due = self._checkpoint_is_due(_CHECKPOINT_INTERVAL[kind])
                    self._poll(stop, save=due or not math.isfinite(loss))
        totals = self._finite_totals()
        progress.epoch_seconds = time.monotonic() - started
        return Totals.from_tensor(totals)

    def _finish_epoch(self, totals: Totals) -> None:
        history, levels, steps = self.progress.history, self.config.hierarchy.level_names, self.batches.steps
        epoch = len(history) + 1
        if self.val or epoch == self.recipe.epochs:
            self._refresh_batch_norm(epoch)
        record = {
            "epoch": epoch,
            "loss": totals.loss,
            "learning_rate": self.recipe.learning_rate_at(epoch * steps - 1, steps),
            "level_weights": dict(zip(levels, self.model.level_weights.tolist(), strict=True)),
            "train_accuracy": dict(zip(levels, totals.accuracy, strict=True)),
            "val_accuracy": self.evaluate(self.val)["accuracy"] if self.val else None,
            "seconds": self.progress.epoch_seconds,
        }
        self.model.end_epoch(totals.accuracy)
        self.step.totals.zero_()
        self.progress = Progress(history=[*history, record])
        self.processes.on_main(lambda: self.folder.write_history(self.progress.history))
        self.log.epoch(record, self.recipe.epochs)

    @torch.no_grad()
    def _refresh_batch_norm(self, epochs_done: int) -> None:
        """Measure afresh the running statistics that too few steps have left near their initial values."""
        steps = epochs_done * self.batches.steps
        stale = {
            module: module.momentum
            for module in self.model.modules()
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)
            and module.training
            and steps * (module.momentum or 1) < 10
        }
        if not stale:
            return
        self.model.eval()  # no dropout, and no change to the other statistics
        for count, batch in enumerate(islice(self.batches.epoch(epochs_done - 1), _BATCH_NORM_BATCHES), 1):
            for module in stale:
                module.train().momentum = 1 / count
            self.model(self.model.standardise(batch.pixels))
        for module, momentum in stale.items():
            module.momentum = momentum

    def _checkpoint_is_due(self, interval: float) -> bool:
        affordable = 20 * (self._save_seconds - _CHEAP_CHECKPOINT)
        return self.processes.is_main and time.monotonic() - self._saved_at >= max(interval, affordable)

    def _poll(self, stop: StopRequest, save: bool) -> None:
        """Save or stop, in every process, if any process wants to."""
        wishes = torch.tensor([bool(stop.signal_number), save], dtype=torch.int64)
        stopping, saving = self.processes.sum(wishes).tolist()
        if stopping or saving:
            self.save()
        if stopping:
            message = f"Stopped and saved. Continue with: {self.folder.resume_command()}"
            raise Interrupted(message, stop.signal_number or signal.SIGTERM)

    def save(self) -> None:
        state = {
            "model": self.model.state_dict(),
            "optimizer": self.step.optimizer.state(),
            "totals": self._finite_totals(),
            "progress": asdict(self.progress),
        }
        started = time.monotonic()
        try:
            self.processes.on_main(lambda: self.folder.write_checkpoint(self.config, state))
        except UsageError as error:
            advice = f"{self._kept()} Continue with: {self.folder.resume_command()}"
            raise UsageError(f"{error}. {advice}") from error
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - started

    def _finite_totals(self) -> torch.Tensor:
        """The totals of all processes, unless the loss or a weight has stopped being finite in any."""
        tensors = [tensor for tensor in self.model.state_dict().values() if tensor.is_floating_point()]
        poison = 0 * nn.utils.get_total_norm(tensors)  # NaN unless all are finite
        totals = self.processes.sum(self.step.totals + poison).cpu()
        if not totals.isfinite().all():
            raise UsageError(
                f"the loss or the weights stopped being finite in epoch {len(self.progress.history) + 1}. "
                f"{self._kept()} Try a new run with --set learning_rate={self.recipe.learning_rate / 10:g}"
            )
        return totals

    def _kept(self) -> str:
        if self.folder.has(CHECKPOINT):
            return f"The last good checkpoint is kept in {self.folder.path}."
        return "No checkpoint had been written yet."
