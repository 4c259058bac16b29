"""Times a layer's forward and backward pass on the example."""

import time

import torch
from torch import Tensor, nn

from hcapsnet_ext.accelerate.finding import Call
from hcapsnet_ext.accelerate.isolation import cloned, tensors_in

_MOST_RUNS, _ENOUGH_SECONDS = 7, 1.0


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


@torch.enable_grad()
def seconds_per_step(layer: nn.Module, call: Call, capsules: str) -> float:
    """The shortest of a few runs."""
    call = Call(cloned(call.arguments), call.positional)
    given: Tensor = call.arguments[capsules].requires_grad_()
    leaves = [given, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    times: list[float] = []
    while len(times) < 2 or (len(times) < _MOST_RUNS and sum(times) < _ENOUGH_SECONDS):
        start = _clock(given.device)
        total = sum(output.sum() for output in tensors_in(call.run(layer.forward)))
        torch.autograd.grad(torch.as_tensor(total), leaves, allow_unused=True)
        times.append(_clock(given.device) - start)
    return min(times)
