"""The class of the layer in stored-by-0.2.0.pt. That file holds a hash of this code, so do not edit it."""

import torch
from torch import nn


def squash(s):
    return s / (1 + s.norm(dim=-1, keepdim=True))


class StoredCapsules(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 5, 4))
        self.iterations = 3

    def activate(self, s):
        square = s.square().sum(-1, keepdim=True) + 1e-5
        return s * square.sqrt() / (1 + square) if self.training else squash(s)

    def forward(self, x, mask):
        votes = torch.einsum("jed,bid->bije", self.weight, x)
        logits = votes.new_zeros(votes.shape[:3])
        for _ in range(self.iterations):
            c = logits.softmax(2) * mask[..., None]
            v = self.activate((c[..., None] * votes).sum(1))
            logits = logits + (votes * v[:, None]).sum(-1)
        return v, c
