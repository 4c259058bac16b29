"""Fused optimisers whose learning rate is a tensor, so that a captured step follows the schedule."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hcapsnet.models.base import Model
from hcapsnet.recipe import Recipe
from hcapsnet.training.muon import muon_step, muon_weights

OptimizerState = dict[str, dict[str, Tensor]]  # by parameter name


class Optimizer:
    def __init__(self, model: Model, recipe: Recipe) -> None:
        self._parameters = dict(model.named_parameters())
        device = model.level_weights.device
        members: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
        by_muon = muon_weights(model) if recipe.optimizer == "muon" else set()
        self._muon_rates = {}
        self._muon_dtype = torch.bfloat16 if recipe.precision == "bfloat16" else torch.float32
        for name, parameter in self._parameters.items():
            if parameter in by_muon:
                self._muon_rates[parameter] = recipe.muon_rate * model.learning_rate_factor(name)
                continue
            decay = recipe.weight_decay if parameter.dim() > 1 else 0.0  # not biases or BatchNorm
            members[model.learning_rate_factor(name), decay].append(parameter)
        self._factors = torch.tensor([factor for factor, _ in members], device=device)
        self._rates = self._factors * recipe.learning_rate
        groups = [
            {"params": parameters, "lr": rate, "weight_decay": decay}
            for ((_, decay), parameters), rate in zip(members.items(), self._rates, strict=True)
        ]
        self._inner = _create(groups, recipe, capturable=device.type == "cuda")
        for weight in self._muon_rates:
            self._inner.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    def zero_grad(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def step(self, learning_rate: Tensor) -> None:
        torch.mul(self._factors, learning_rate, out=self._rates)
        self._inner.step()
        for weight, factor in self._muon_rates.items():
            if weight.grad is not None:
                momentum = self._inner.state[weight]["momentum_buffer"]
                muon_step(weight, momentum, factor * learning_rate, self._muon_dtype)

    def state(self) -> OptimizerState:
        """The live tensors, not copies."""
        state = self._inner.state
        return {name: state[parameter] for name, parameter in self._parameters.items() if parameter in state}

    def restore(self, saved: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Take the values of `saved`, in place where the tensors exist, since a graph holds their addresses.

        State that `saved` lacks becomes zero, which each of these optimisers treats as a fresh start.
        """
        for name, parameter in self._parameters.items():
            if name in saved:
                state = self._inner.state[parameter]
                for key, value in saved[name].items():
                    if key not in state:
                        # Fused kernels need the parameter's strides, and the step count on its device.
                        like = value if key == "step" else parameter
                        state[key] = torch.empty_like(like, device=parameter.device)
                    state[key].copy_(value)
            elif parameter in self._inner.state:
                for value in self._inner.state[parameter].values():
                    value.zero_()


def _create(groups: list[dict[str, Any]], recipe: Recipe, capturable: bool) -> torch.optim.Optimizer:
    if recipe.optimizer in ("sgd", "nesterov"):
        nesterov = recipe.optimizer == "nesterov"
        sgd = torch.optim.SGD(groups, momentum=recipe.momentum, nesterov=nesterov, fused=True)
        # The fused kernel cannot start the momentum of a thawed parameter while others have theirs.
        for group in groups:
            for parameter in group["params"]:
                sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    kind = torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.AdamW
    betas = (recipe.momentum, 0.999)
    return kind(groups, betas=betas, eps=recipe.adam_eps, fused=True, capturable=capturable)
