"""The loop over epochs and steps. It touches no file and prints nothing: its caller follows its events."""

import copy
import math
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from hcapsnet.data import Dataset, Split
from hcapsnet.errors import UsageError
from hcapsnet.hierarchy.probabilities import fit_temperature
from hcapsnet.runs.config import RunConfig
from hcapsnet.runs.evaluation import score_split, summarise
from hcapsnet.training.batches import Batches, pixel_statistics
from hcapsnet.training.config import fit_to_device
from hcapsnet.training.events import EpochDone, EpochStarted, Event, StepDone
from hcapsnet.training.processes import Processes
from hcapsnet.training.step import Totals, TrainingStep

_BATCH_NORM_BATCHES = 16


class Diverged(UsageError):
    """The loss or a weight is no longer finite. Every process raises it at the same point."""


@dataclass
class Progress:
    step: int  # within the current epoch
    epoch_seconds: float
    history: list[dict[str, Any]]  # a record for each finished epoch


class Trainer:
    """Call `start`, or `restore` with an earlier `state()`. Then go through `fit()`."""

    def __init__(self, config: RunConfig, dataset: Dataset, processes: Processes) -> None:
        if config.recipe.batch_size % processes.count or config.recipe.batch_size < 2 * processes.count:
            raise UsageError(
                f"a batch of {config.recipe.batch_size} does not divide among {processes.count} processes "
                "in equal shares of two or more; choose another with --set batch_size=N"
            )
        self.config, self.dataset, self.processes = config, dataset, processes
        device = processes.device
        self.recipe = fit_to_device(config.recipe, device, len(dataset.train))
        self.model = config.build_model(device, config.backend)
        self.step = TrainingStep(self.model, self.recipe, processes)
        self.batches = Batches(dataset.train, config.hierarchy, self.recipe, config.seed, processes)
        self.val = dataset.val.to(device) if dataset.val else None
        self.progress = Progress(step=0, epoch_seconds=0.0, history=[])
        self.kept: dict[str, Any] = {}  # the validated epoch that the run answers with, as in docs/runs.md
        self.preparation_seconds = 0.0  # compiling and capturing

    @property
    def finished(self) -> bool:
        return len(self.progress.history) == self.recipe.epochs

    @property
    def has_begun(self) -> bool:
        return bool(self.progress.history or self.progress.step)

    def start(self) -> None:
        mean, deviation = pixel_statistics(self.dataset.train)
        self.model.pixel_mean.fill_(mean)
        self.model.pixel_std.fill_(deviation)
        self.model.start_run(self.dataset.train.labels)

    def restore(self, stored: Mapping[str, Any]) -> None:
        self.progress = msgspec.convert(stored["progress"], Progress)
        begun = len(self.progress.history) + bool(self.progress.step)
        if self.recipe.epochs < begun:
            raise UsageError(f"cannot resume with {self.recipe.epochs} epochs: the run has reached {begun}")
        self.model.load_state_dict(stored["model"])
        self.kept = copy.deepcopy(stored["kept"])
        self.step.optimizer.restore(stored["optimizer"])
        if self.processes.is_main:  # the stored totals are the sum over all processes
            self.step.totals.copy_(stored["totals"])

    def state(self) -> dict[str, Any]:
        """What `restore` takes. Its tensors are the live ones. Every process has to ask for it."""
        return {
            "model": self.model.state_dict(),
            "optimizer": self.step.optimizer.state(),
            "totals": self._finite_totals(),
            "progress": asdict(self.progress),
            "kept": self.kept,
        }

    def fit(self) -> Generator[Event, None, None]:
        """Train for the remaining epochs, pausing at each event. Closing the generator stops training."""
        try:
            while not self.finished:
                yield from self._train_epoch()
                yield EpochDone(self._finish_epoch())
        finally:
            self.step.release()

    def running_loss(self) -> float | None:
        """This process's mean loss in the epoch so far; None on a GPU, where reading it would wait."""
        return Totals.from_tensor(self.step.totals).loss if self.step.totals.is_cpu else None

    def scores(self, split: Split) -> list[Tensor]:
        """Each level's scores [N, K]. Each process works out a share, and all get the whole."""
        processes = self.processes
        processes.share_buffers(self.model)
        share = torch.arange(len(split)).tensor_split(processes.count)[processes.rank]
        shares = processes.gather(score_split(self.model, split, share))
        return [torch.cat(level) for level in zip(*shares, strict=True)]

    def evaluate(self, split: Split) -> dict[str, Any]:
        return summarise(self.config.hierarchy, self.scores(split), split.labels)

    def test(self) -> dict[str, Any]:
        """The metrics of the kept epoch. Its weights replace the last ones, so save before."""
        if "model" in self.kept:
            self.model.load_state_dict(self.kept["model"])
        test, temperature = self.dataset.test, self.kept.get("temperature")
        metrics = summarise(self.config.hierarchy, self.scores(test), test.labels, temperature)
        return metrics | {"kept_epoch": self.kept.get("epoch", len(self.progress.history))}

    def _train_epoch(self) -> Iterator[Event]:
        progress, epoch = self.progress, len(self.progress.history)
        self.model.train()
        self.model.start_epoch(epoch, self.recipe.epochs)
        started = time.monotonic()
        self.step.prepare()
        self.preparation_seconds += time.monotonic() - started
        yield EpochStarted(epoch + 1, progress.step, self.batches.steps)

        started = time.monotonic() - progress.epoch_seconds
        for batch in self.batches.epoch(epoch, progress.step):
            self.step(batch)
            progress.step += 1
            progress.epoch_seconds = time.monotonic() - started
            yield StepDone(progress.step)
        if self.step.totals.is_cuda:
            torch.cuda.synchronize(self.processes.device)
        progress.epoch_seconds = time.monotonic() - started

    def _finish_epoch(self) -> dict[str, Any]:
        totals = Totals.from_tensor(self._finite_totals())
        history, levels, steps = self.progress.history, self.config.hierarchy.level_names, self.batches.steps
        epoch = len(history) + 1
        if self.val or epoch == self.recipe.epochs:
            self.refresh_batch_norm(epoch)
        record = {
            "epoch": epoch,
            "loss": totals.loss,
            "learning_rate": self.recipe.learning_rate_at(epoch * steps - 1, steps),
            "level_weights": dict(zip(levels, self.model.level_weights.tolist(), strict=True)),
            "train_accuracy": dict(zip(levels, totals.accuracy, strict=True)),
            "val_accuracy": self._validate(self.val, epoch) if self.val else None,
            "seconds": self.progress.epoch_seconds,
        }
        self.model.end_epoch(totals.accuracy)
        self.step.totals.zero_()
        self.progress = Progress(step=0, epoch_seconds=0.0, history=[*history, record])
        return record

    def _validate(self, val: Split, epoch: int) -> dict[str, float | None]:
        """Each level's accuracy. Keeps this epoch, unless the recipe keeps the best and it falls short."""
        hierarchy, scores = self.config.hierarchy, self.scores(val)
        metrics = summarise(hierarchy, scores, val.labels)
        merit = metrics["decodings"]["path"]["hierarchical"]["exact_match"]
        if self.recipe.balance and metrics["leaves"]["images"]:
            merit = metrics["leaves"]["mean_recall"]
        best = max(merit, self.kept.get("merit", 0)) if self.recipe.keep_best else merit
        # On few images some early epoch often leads by chance, and is worse on new ones.
        standard_error = math.sqrt(best * (1 - best) / len(val))
        if merit >= best - self.recipe.keep_tolerance * standard_error:
            temperature = fit_temperature(hierarchy, scores, val.labels)
            self.kept = {"epoch": epoch, "merit": best, "temperature": temperature}
            if self.recipe.keep_best:
                self.kept["model"] = copy.deepcopy(self.model.state_dict())
        return metrics["accuracy"]

    @torch.no_grad()
    def refresh_batch_norm(self, epochs_done: int) -> None:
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

    def _finite_totals(self) -> Tensor:
        """The totals of all processes, unless the loss or a weight has stopped being finite in any."""
        tensors = [tensor for tensor in self.model.state_dict().values() if tensor.is_floating_point()]
        poison = 0 * nn.utils.get_total_norm(tensors)  # NaN unless all are finite
        totals = self.processes.sum(self.step.totals + poison).cpu()
        if not totals.isfinite().all():
            raise Diverged(
                f"the loss or the weights stopped being finite in epoch {len(self.progress.history) + 1}; "
                f"try a new run with --set learning_rate={self.recipe.learning_rate / 10:g}"
            )
        return totals
