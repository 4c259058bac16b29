"""The batches of each epoch: a function of the seed and the step alone, so a resumed run sees the same."""

from collections.abc import Iterator

import numpy as np
import torch

from hcapsnet.data import Split
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.recipe import Recipe
from hcapsnet.training.augment import draw
from hcapsnet.training.config import steps_per_epoch
from hcapsnet.training.processes import Processes
from hcapsnet.training.step import StepInputs

_STREAMED_SAMPLE = 4096


class Batches:
    """This process's share of each batch, on its device."""

    def __init__(
        self, split: Split, hierarchy: Hierarchy, recipe: Recipe, seed: int, processes: Processes
    ) -> None:
        self.split = split.to(processes.device)
        self.recipe = recipe
        self.seed = seed
        self.processes = processes
        self.steps = steps_per_epoch(recipe, len(split))
        # Images with the same labels share one row of targets.
        distinct, rows = split.labels.unique(dim=0, return_inverse=True)
        levels = [level.bool() for level in hierarchy.targets(distinct)]
        known = torch.stack([level.any(1) for level in levels], dim=1)
        self._targets = torch.cat([*levels, known], dim=1).to(processes.device)
        self._target_rows = rows

    def plan(self, epoch: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The images [steps, B] and the draws [steps, B, columns] of an epoch, on the host."""
        rng = np.random.default_rng([self.seed, epoch])
        samples = self.steps * self.recipe.batch_size
        if self.recipe.balance:
            rows = self._target_rows.cpu().numpy()
            chances = 1 / np.bincount(rows)[rows]
            order = torch.from_numpy(rng.choice(len(rows), samples, p=chances / chances.sum()))
        else:
            order = torch.from_numpy(rng.permutation(len(self.split))[:samples])
        draws = draw(self.recipe, samples, self.split.image_shape[1:], rng)
        shares, rank = (self.steps, self.processes.count, -1), self.processes.rank
        return order.unflatten(0, shares)[:, rank], draws.unflatten(0, shares)[:, rank]

    def epoch(self, epoch: int, first_step: int = 0) -> Iterator[StepInputs]:
        """Send the epoch's plan to the device. The iterator then copies nothing but streamed images."""
        recipe, processes = self.recipe, self.processes
        order, draws = (table[first_step:] for table in self.plan(epoch))
        target_rows = self._target_rows[order]
        steps = range(epoch * self.steps + first_step, (epoch + 1) * self.steps)
        rates = torch.tensor([recipe.learning_rate_at(step, self.steps) for step in steps])
        target_rows, draws, rates = (table.to(processes.device) for table in (target_rows, draws, rates))
        images = (
            map(self.split.images, order.to(processes.device))
            if self.split.resident
            else (batch.images for batch in self.split.batches(order))
        )
        return self._iterate(steps, images, target_rows, draws, rates)

    def _iterate(
        self,
        steps: range,
        images: Iterator[torch.Tensor],
        target_rows: torch.Tensor,
        draws: torch.Tensor,
        rates: torch.Tensor,
    ) -> Iterator[StepInputs]:
        device = self.processes.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else None
        for position, (step, pixels) in enumerate(zip(steps, images, strict=True)):
            # Seeding each step fixes dropout too, with no generator state to save. A graph's replay
            # reads the generator afresh.
            seed = np.random.SeedSequence([self.seed, step, self.processes.rank, 1]).generate_state(1)[0]
            (generator or torch.default_generator).manual_seed(int(seed))
            yield StepInputs(pixels, self._targets[target_rows[position]], draws[position], rates[position])


def pixel_statistics(split: Split) -> tuple[float, float]:
    """One mean and deviation over all channels, on a scale of 0 to 1; of an even sample if streamed."""
    return split.moments(1 if split.resident else max(1, len(split) // _STREAMED_SAMPLE))
