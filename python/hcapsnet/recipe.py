"""How a model is trained: budget, optimiser, learning rate and augmentation."""

from dataclasses import dataclass, field
from typing import Literal

from hcapsnet.settings import Settings


@dataclass(frozen=True)
class Recipe(Settings):
    """The defaults are H-CapsNet's published recipe. docs/recipes.md describes each field."""

    epochs: int = 100
    batch_size: int = 32
    steps_per_epoch: int | None = None  # at most; None: every whole batch
    balance: bool = field(default=False, kw_only=True)
    keep_best: bool = field(default=False, kw_only=True)
    keep_tolerance: float = field(default=0.0, kw_only=True)  # in standard errors

    optimizer: Literal["adam", "adamw", "sgd", "nesterov", "muon"] = "adam"
    learning_rate: float = 1e-3
    muon_rate: float = field(default=10.0, kw_only=True)  # a factor on the rate
    momentum: float = 0.9
    adam_eps: float = 1e-7
    weight_decay: float = 0.0

    schedule: Literal["exponential", "step", "linear"] = "exponential"
    decay: float = 0.95
    decay_after: int = 10
    # (share of the epochs done, factor on the rate): shares, so that a shorter run keeps the shape.
    milestones: tuple[tuple[float, float], ...] = ()
    warmup: float = 0.15

    mixup: float = 0.2
    shift: float = 0.1
    crop: float = field(default=1.0, kw_only=True)  # the least share of the area
    flip: bool = False
    erase: float = 0.0

    # None: chosen by device and by the length of the run.
    precision: Literal["float32", "bfloat16", "fastest"] | None = None
    compile: bool | None = None
    cuda_graph: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        self.require_at_least(1, "epochs", "steps_per_epoch")
        self.require_at_least(2, "batch_size")
        self.require_at_least(0, "weight_decay", "muon_rate", "adam_eps", "decay_after", "mixup")
        self.require_at_least(0, "keep_tolerance")
        self.require_fraction("decay", "warmup", "shift", "erase")
        self.require("learning_rate", self.learning_rate > 0, "above 0")
        self.require("crop", 0 < self.crop <= 1, "above 0 and at most 1")
        self.require("momentum", 0 < self.momentum < 1, "above 0 and below 1")
        valid = all(0 <= share <= 1 and factor >= 0 for share, factor in self.milestones)
        self.require("milestones", valid, "pairs of a share between 0 and 1 and a factor of at least 0")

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
