"""H-CapsNet's training as most people would write it: the baseline that the trainer is timed against.

It is eager float32 with PyTorch's default memory layout and optimiser, keeps its data on the host, and reads
the loss and the accuracies after every step. It takes the trainer's random numbers, so that a test can hold
the two against each other.
"""

import torch
from torch import Tensor
from torch.nn import functional

from hcapsnet.models.base import Model, Target
from hcapsnet.recipe import Recipe
from hcapsnet.training import augment
from hcapsnet.training.muon import muon_step, muon_weights


class PlainLoop:
    def __init__(self, model: Model, recipe: Recipe) -> None:
        self.model = model.train()
        self.recipe = recipe
        self.device = model.level_weights.device
        for parameter in model.parameters():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        self.momenta = {p: torch.zeros_like(p) for p in muon_weights(model) if recipe.optimizer == "muon"}
        matrices = [p for p in model.parameters() if p.dim() > 1 and p not in self.momenta]
        groups = [
            {"params": matrices, "weight_decay": recipe.weight_decay},
            {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
        ]
        kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "muon": torch.optim.AdamW}[
            recipe.optimizer
        ]
        self.optimizer = kind(groups, betas=(recipe.momentum, 0.999), eps=recipe.adam_eps)
        self.right = [0] * len(model.hierarchy.sizes)
        self.seen = 0

    def step(self, pixels: Tensor, labels: Tensor, draws: Tensor, learning_rate: float) -> float:
        """One step on fully labelled images of a tree. Returns the loss."""
        model = self.model
        pixels, labels, draws = (tensor.to(self.device) for tensor in (pixels, labels, draws))
        share = draws[:, augment.MIX, None]
        targets = []
        for level, size in enumerate(model.hierarchy.sizes):
            one_hot = functional.one_hot(labels[:, level], size).float()
            mixed = share * one_hot + (1 - share) * one_hot.roll(1, 0)
            targets.append(Target(mixed, torch.ones(len(labels), device=self.device)))
        images = augment.augment_images(model.standardise(pixels), draws, self.recipe)
        images = images.clone(memory_format=torch.contiguous_format)

        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        model.zero_grad()
        output = model(images, targets)
        loss = model.loss(output, images, targets)
        loss.backward()
        self.optimizer.step()
        with torch.no_grad():
            for weight, momentum in self.momenta.items():
                muon_step(
                    weight, momentum, torch.tensor(self.recipe.muon_rate * learning_rate), torch.float32
                )

        self.seen += len(labels)
        for level, (scores, target) in enumerate(zip(output.scores, targets, strict=True)):
            self.right[level] += int((scores.argmax(1) == target.classes.argmax(1)).sum())
        return loss.item()

    def end_epoch(self) -> None:
        self.model.end_epoch([right / self.seen for right in self.right])
        self.right, self.seen = [0] * len(self.right), 0
