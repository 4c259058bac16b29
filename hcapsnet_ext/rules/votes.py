"""A rule's votes, which are stored only for so few samples that they are no larger than the weight."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hcapsnet_ext import functional
from hcapsnet_ext.reference.blocks import stored_votes
from hcapsnet_ext.runtime.torch_private import in_transform
from hcapsnet_ext.runtime.tracing import is_making_a_program


class RebuiltVotes(NamedTuple):
    """Each product is one of the building blocks."""

    u: Tensor
    weight: Tensor
    matrix_pose: bool

    def total(self) -> Tensor:
        return self.transform(self.u.new_ones(()))

    def transform(self, c: Tensor) -> Tensor:
        return functional.vote_transform(self.u, self.weight, c, matrix_pose=self.matrix_pose)

    def agreement(self, x: Tensor) -> Tensor:
        return functional.agreement(self.u, self.weight, x, matrix_pose=self.matrix_pose)

    def squared_lengths(self) -> Tensor:
        return functional.squared_vote_lengths(self.u, self.weight, matrix_pose=self.matrix_pose)

    def centred(self) -> "RebuiltVotes":
        """For vectors, centred matrices give centred votes."""
        return self._replace(weight=self.weight - self.weight.mean(-2, keepdim=True))


class StoredVotes(NamedTuple):
    """The same products, of votes [..., I, J, E]."""

    votes: Tensor

    def total(self) -> Tensor:
        return self.votes.sum(-3)

    def transform(self, c: Tensor) -> Tensor:
        return (c[..., None] * self.votes).sum(-3)

    def agreement(self, x: Tensor) -> Tensor:
        return (self.votes * x[..., None, :, :]).sum(-1)

    def squared_lengths(self) -> Tensor:
        return (self.votes * self.votes).sum(-1)

    def centred(self) -> "StoredVotes":
        return StoredVotes(self.votes - self.votes.mean(-1, keepdim=True))


Votes = RebuiltVotes | StoredVotes


def votes_of(u: Tensor, weight: Tensor, matrix_pose: bool = False) -> Votes:
    """Each block reads the whole weight and writes a gradient for it, which a few samples do not repay."""
    # A program or a vmap may hold more samples than it shows.
    if u.is_cpu and not is_making_a_program() and not in_transform():
        # Measured: storing wins for one sample, and for more while the votes are a fraction of the weight.
        fraction = 2 if torch.is_grad_enabled() and weight.requires_grad else 8
        most_samples = 1 if matrix_pose else max(1, weight.shape[-1] // fraction)
        are_few = math.prod(u.shape[:-1]) <= most_samples * weight.shape[0]
        if torch.compiler.is_compiling():  # where a test would constrain a dynamic batch
            are_few = torch.fx.experimental.symbolic_shapes.statically_known_true(are_few)
        if are_few:
            return StoredVotes(stored_votes(u, weight, matrix_pose=matrix_pose))
    return RebuiltVotes(u, weight, matrix_pose)
