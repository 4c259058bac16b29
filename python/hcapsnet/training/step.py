"""One training step on fixed buffers: a GPU replays it from a CUDA graph, a CPU runs the same code."""

import copy
import gc
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hcapsnet.errors import notice, shortened
from hcapsnet.limits import is_out_of_memory
from hcapsnet.models.base import Model
from hcapsnet.recipe import Recipe
from hcapsnet.training import capture
from hcapsnet.training.augment import augment_images, augment_targets, draw
from hcapsnet.training.optimizer import Optimizer
from hcapsnet.training.processes import Processes

_WARM_UP_STEPS = 3
# DistributedDataParallel rebuilds its buckets and times itself during its first ten steps.
_DISTRIBUTED_WARM_UP_STEPS = 11


class StepInputs(NamedTuple):
    pixels: Tensor  # uint8 [B, C, H, W]
    targets: Tensor  # [B, all classes + levels], as `augment_targets` takes them
    draws: Tensor  # [B, DRAW_COLUMNS]
    learning_rate: Tensor  # a scalar


def _warm_up_batch(model: Model, recipe: Recipe, size: int) -> StepInputs:
    """Random images and labels. Tuning compares the plans' gradients, so these must not be zero."""
    rng, sizes = np.random.default_rng(0), model.hierarchy.sizes
    pixels = torch.from_numpy(rng.integers(0, 256, (size, *model.image_shape), dtype=np.uint8))
    labels = np.full((size, len(sizes)), -1)
    labels[:, -1] = rng.integers(sizes[-1], size=size)
    levels = model.hierarchy.targets(torch.from_numpy(labels))
    return StepInputs(
        pixels.contiguous(memory_format=torch.channels_last),
        torch.cat([*levels, torch.ones(size, len(sizes))], dim=1),
        draw(recipe, size, model.image_shape[1:], rng),
        torch.zeros(()),
    )


class Totals(NamedTuple):
    """What `TrainingStep.totals` adds up to."""

    loss: float
    accuracy: list[float | None]

    @classmethod
    def from_tensor(cls, totals: Tensor) -> "Totals":
        loss, steps, *counts = totals.tolist()
        right, labelled = counts[: len(counts) // 2], counts[len(counts) // 2 :]
        return cls(loss / max(steps, 1), [r / n if n else None for r, n in zip(right, labelled, strict=True)])


class Objective(nn.Module):
    """From raw pixels to the loss: the part that is compiled, and that DistributedDataParallel wraps."""

    def __init__(self, model: Model, recipe: Recipe) -> None:
        super().__init__()
        self.model = model
        self.recipe = recipe
        self.sizes = list(model.hierarchy.sizes)

    def forward(self, pixels: Tensor, target_rows: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and this step's share of `TrainingStep.totals`."""
        images = augment_images(self.model.standardise(pixels), draws, self.recipe)
        targets = augment_targets(target_rows, draws, self.recipe, self.sizes)
        half = self.recipe.precision == "bfloat16"
        # A cached cast of the weights would be replayed stale.
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=half, cache_enabled=False):
            output = self.model(images, targets)
            loss = self.model.loss(output, images, targets)
        with torch.no_grad():
            hits = [
                target.classes.gather(1, scores.argmax(1, keepdim=True))[:, 0] >= target.classes.amax(1)
                for scores, target in zip(output.scores, targets, strict=True)
            ]
            labelled = torch.stack([target.known for target in targets]) >= 0.5
            counts = torch.cat([torch.stack(hits) & labelled, labelled]).sum(1)
            total = loss.detach().float().view(1)
            return loss, torch.cat([total, torch.ones_like(total), counts.float()])


class TrainingStep:
    """Call it with each batch, after `prepare`. It never waits for the device."""

    def __init__(self, model: Model, recipe: Recipe, processes: Processes) -> None:
        self.model = model
        self.optimizer = Optimizer(model, recipe)
        self.processes = processes
        device, sizes = processes.device, model.hierarchy.sizes
        # Summed loss, steps, then for each level the right answers, then the labelled samples.
        self.totals = torch.zeros(2 + 2 * len(sizes), dtype=torch.float64, device=device)
        batch = _warm_up_batch(model, recipe, recipe.batch_size // processes.count)
        self._buffers = StepInputs(*(tensor.to(device) for tensor in batch))
        self._objective = Objective(model, recipe)
        # What is asked for, until `prepare` finds that it cannot be done.
        self.compiled = bool(recipe.compile)
        self.captured = recipe.cuda_graph and device.type == "cuda"
        if self.compiled:
            torch.compiler.reset()  # or many runs in one process reach the limit on recompiling
            self._objective.compile(dynamic=False)
        self._forward: nn.Module = self._objective
        self._graph: torch.cuda.CUDAGraph | None = None
        self._stage: int | None = None

    def prepare(self) -> None:
        """Compile and capture the step if the model has entered a new stage. Changes no training state."""
        if self._stage == self.model.stage:
            return
        self.release()
        with capture.preparing(self.processes.device, self._objective.recipe.tune_plans):
            # The trials come before `_wrap`, so that a process that fails one leaves no other waiting.
            if self.compiled and not self._works("compile", partial(self.warm_up, 1)):
                self.compiled = False
                self._forward = self._objective = Objective(self.model, self._objective.recipe)
            if self.processes.device.type == "cuda":
                self.warm_up(1)  # what happens only once may wait for the GPU
            if self.captured:
                self.captured = self._works("cuda_graph", partial(self.warm_up, 1, capture.without_waiting))
            self._wrap()
            if self.captured:
                self.warm_up(_DISTRIBUTED_WARM_UP_STEPS if self.processes.count > 1 else _WARM_UP_STEPS)
                self.captured = self._works("cuda_graph", self._capture)
                if not self.captured:
                    self.release()  # the gradient hooks were left in the middle of a step
                    self._wrap()
        self._stage = self.model.stage

    def release(self) -> None:
        """Drop the graph and the gradient hooks. NCCL cannot shut down while a graph still uses it."""
        had_hooks = self._forward is not self._objective
        self._graph, self._forward, self._stage = None, self._objective, None
        self.optimizer.zero_grad()
        if had_hooks:
            gc.collect()

    def __call__(self, batch: StepInputs) -> None:
        for buffer, value in zip(self._buffers, batch, strict=True):
            buffer.copy_(value, non_blocking=True)
        if self._graph is None:
            self._run()
        else:
            self._graph.replay()

    def warm_up(self, steps: int, watch: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """Run `steps` steps, so that everything lazy exists, and then undo what they did."""
        weights, moments = copy.deepcopy((self.model.state_dict(), self.optimizer.state()))
        totals, device = self.totals.clone(), self.processes.device
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []), warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*capturable=True.*")
                for _ in range(steps):
                    with watch():
                        self._run()
        finally:
            self.model.load_state_dict(weights)
            self.optimizer.restore(moments)
            self.totals.copy_(totals)

    def _works(self, setting: str, trial: Callable[[], None]) -> bool:
        """Whether `trial` succeeds in every process. If not, the user is told once."""
        cause = None
        try:
            trial()
        except Exception as error:  # compilers and captures raise many types
            if is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {error}".partition("\n\n")[0]
        cause = next(filter(None, self.processes.gather(cause)), None)
        if cause and self.processes.is_main:
            notice(
                f"The step cannot be {'compiled' if setting == 'compile' else 'captured in a CUDA graph'}, "
                f"so training goes on without that ({shortened(' '.join(cause.split()), 300)}). "
                f"--set {setting}=false skips the attempt."
            )
        return cause is None

    def _run(self) -> None:
        pixels, targets, draws, learning_rate = self._buffers
        self.optimizer.zero_grad()
        loss, totals = self._forward(pixels, targets, draws)
        loss.backward()
        with torch.no_grad():
            self.optimizer.step(learning_rate)
            self.model.after_step()
            self.totals += totals

    def _wrap(self) -> None:
        if self.processes.count > 1:
            # It would wait for the gradients of weights that the loss never uses, as some backbones have.
            self.warm_up(1)
            for parameter in self.model.parameters():
                parameter.requires_grad_(parameter.grad is not None)
            self._forward = DistributedDataParallel(self._objective, gradient_as_bucket_view=True)

    def _capture(self) -> None:
        self.optimizer.zero_grad()  # so that the graph allocates the gradients from its own pool
        self._graph = capture.record(self._run)
