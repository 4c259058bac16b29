"""How a model is trained: budget, optimiser, learning rate and augmentation."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from hcapsnet.settings import Count, CountOrZero, NonNegative, Positive, Settings, Share


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """The training settings, which docs/recipes.md describes. The defaults are H-CapsNet's published ones.

    Example:
        >>> Recipe(epochs=10).updated({"flip": "true"}).flip
        True
    """

    epochs: Count = 100
    batch_size: Annotated[int, Meta(ge=2, description="a whole number of at least 2")] = 32
    steps_per_epoch: Count | None = None  # at most; None: every whole batch
    balance: bool = False
    keep_best: bool = False
    keep_tolerance: NonNegative = 0.0  # in standard errors

    optimizer: Literal["adam", "adamw", "sgd", "nesterov", "muon"] = "adam"
    learning_rate: Positive = 1e-3
    muon_rate: NonNegative = 10.0  # a factor on the rate
    momentum: Annotated[float, Meta(gt=0, lt=1, description="a number above 0 and below 1")] = 0.9
    adam_eps: NonNegative = 1e-7
    weight_decay: NonNegative = 0.0

    schedule: Literal["exponential", "step", "linear"] = "exponential"
    decay: Share = 0.95
    decay_after: CountOrZero = 10
    # (share of the epochs done, factor on the rate): shares, so that a shorter run keeps the shape.
    milestones: tuple[tuple[Share, NonNegative], ...] = ()
    warmup: Share = 0.15

    mixup: NonNegative = 0.2
    shift: Share = 0.1
    crop: Annotated[float, Meta(gt=0, le=1, description="a number above 0 and at most 1")] = 1.0
    flip: bool = False
    erase: Share = 0.0

    # None: chosen by device and by the length of the run.
    precision: Literal["float32", "bfloat16", "fastest"] | None = None
    compile: bool | None = None
    cuda_graph: bool = True
    tune_plans: bool = False

    def learning_rate_at(self, step: int, steps_per_epoch: int) -> float:
        """The rate of optimiser step `step`, counted from 0 over the whole run."""
        epoch = step // steps_per_epoch
        if self.schedule == "exponential":
            factor = self.decay ** max(0, epoch + 1 - self.decay_after)
        elif self.schedule == "step":
            passed = [factor for share, factor in sorted(self.milestones) if epoch / self.epochs >= share]
            factor = passed[-1] if passed else 1.0
        else:
            done = (step + 0.5) / (self.epochs * steps_per_epoch)
            factor = done / self.warmup if done < self.warmup else (1 - done) / (1 - self.warmup)
        return self.learning_rate * factor
