"""Routing layers in plain PyTorch, as other projects write them, and a check that is not the library's."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

SIZES = {"i": 7, "j": 3, "e": 5, "d": 4}


class Plain(nn.Module):
    """The paper's layer. A subclass changes one step."""

    def __init__(self, weight="ijed", given="bid", result="bje", iterations=3, **sizes):
        super().__init__()
        self.axes, self.iterations = (weight, given, result), iterations
        self.weight = nn.Parameter(0.1 * torch.randn([(SIZES | sizes)[letter] for letter in weight]))

    def votes(self, x):
        return torch.einsum(f"{self.axes[0]},{self.axes[1]}->bije", self.weight, x)

    def start(self, votes):
        return torch.zeros(votes.shape[:3])

    def couple(self, logits):
        return logits.softmax(2)

    def total(self, c, votes, last):
        return (c[..., None] * votes).sum(1)

    def squash(self, s, dim=-1):
        q = (s**2).sum(dim, keepdim=True)
        return q / (1 + q) * s / q.sqrt()

    def update(self, logits, votes, v):
        return logits + (votes * v[:, None]).sum(-1)

    def count(self):
        return self.iterations

    def finish(self, v, c):
        return torch.einsum(f"bje->{self.axes[2]}", v)

    def forward(self, x):
        votes = self.votes(x)
        logits = self.start(votes)
        for step in range(self.count()):
            c = self.couple(logits)
            v = self.squash(self.total(c, votes, step == self.count() - 1))
            logits = self.update(logits, votes, v)
        return self.finish(v, c)


def variant(*args, tensors=(), options=(), **steps):
    """A `Plain` layer with other steps, and with further parameters of zeros."""
    layer = type("Capsules", (Plain,), steps)(*args, **dict(options))
    for name, shape in dict(tensors).items():
        setattr(layer, name, nn.Parameter(torch.zeros(shape)))
    return layer


class Masked(Plain):
    """For sequences of any length, with a softmax over the inputs."""

    def __init__(self, style):
        super().__init__("jed")
        self.style = style

    def forward(self, x, mask=None):
        votes = self.votes(x)
        logits = self.start(votes)
        for _ in range(self.iterations):
            if mask is None:
                c = logits.softmax(1)
            elif self.style == "after":
                c = logits.softmax(1) * mask[..., None]
            else:
                dropped = mask if self.style == "padding" else mask == 0
                c = F.softmax(logits.masked_fill(dropped[..., None], -1e9), dim=1)
            v = self.squash(self.total(c, votes, False))
            logits = self.update(logits, votes, v)
        return v


class Net(nn.Module):
    def __init__(self, capsules=None):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(6, 28), nn.BatchNorm1d(28), nn.Dropout(0.1))
        self.capsules = capsules or Plain()

    def forward(self, x):
        return self.capsules(self.features(x).view(len(x), 7, 4)).norm(dim=-1)


def results_of(module, *args, **kwargs):
    """Outputs and gradients in float64, with large parameters that depend on nothing but their shapes."""
    module, before = copy.deepcopy(module).double(), torch.get_default_dtype()
    args = [x.double().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    torch.set_default_dtype(torch.float64)
    try:
        torch.manual_seed(5)
        for parameter in module.parameters():
            parameter.data.normal_()
        outputs = module(*args, **kwargs)
        outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
        sum((output * torch.randn(output.shape)).sum() for output in outputs).backward()
    finally:
        torch.set_default_dtype(before)
    return outputs, args[0].grad, [parameter.grad for parameter in module.parameters()]


def assert_same(old, new, *args, **kwargs):
    expected, found = results_of(old, *args, **kwargs), results_of(new, *args, **kwargs)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)
