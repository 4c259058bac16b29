"""Hahn's variant of EM routing in plain PyTorch. Each form takes windows: u [N, I, P, P] and a [N, I]."""

import torch
from harness.case import Form
from torch import Tensor
from torch.nn import functional as F

from em_benchmark.shapes import KERNEL, SIDE

EPSILON, INVERSE_TEMPERATURE = 1e-12, 0.01


def on_windows(
    form: Form, u: Tensor, a: Tensor, *parameters: Tensor, stride: int, iterations: int
) -> tuple[Tensor, Tensor]:
    starts = u.shape[1] - KERNEL + 1
    u, a = (
        torch.cat(
            [
                x[:, y0 : y0 + starts : stride, x0 : x0 + starts : stride]
                for y0 in range(KERNEL)
                for x0 in range(KERNEL)
            ],
            dim=3,
        )
        for x in (u, a)
    )
    v, act = form(u.flatten(0, 2).unflatten(-1, (SIDE, SIDE)), a.flatten(0, 2), *parameters, iterations)
    return v.unflatten(0, a.shape[:3]), act.unflatten(0, a.shape[:3])


def _evidence(count: Tensor, log_deviation: Tensor, beta_u: Tensor, beta_a: Tensor, iteration: int) -> Tensor:
    cost = count * (SIDE * SIDE * beta_u + log_deviation)
    return INVERSE_TEMPERATURE * (1 - 0.95 ** (iteration + 1)) * (beta_a - cost)


def einsum(
    u: Tensor, a: Tensor, weight: Tensor, beta_u: Tensor, beta_a: Tensor, iterations: int
) -> tuple[Tensor, Tensor]:
    """Votes [N, I, J, E] from one matrix product, then the usual loop."""
    votes = torch.einsum("nipk,ijkq->nijpq", u, weight).flatten(3)
    weights = a[:, :, None]
    for iteration in range(iterations):
        count = weights.sum(1)
        shares = (weights / (count[:, None] + EPSILON))[..., None]
        v = (shares * votes).sum(1)
        squares = (votes - v[:, None]).square()
        variance = (shares * squares).sum(1) + EPSILON
        log_deviation = variance.log().sum(2) / 2
        evidence = _evidence(count, log_deviation, beta_u, beta_a, iteration)
        if iteration < iterations - 1:
            prior = F.logsigmoid(evidence) - log_deviation
            weights = a[:, :, None] * (prior[:, None] - (squares * (0.5 / variance)[:, None]).sum(3)).softmax(
                2
            )
    return v, evidence.sigmoid()


def outputs_last(
    u: Tensor, a: Tensor, weight: Tensor, beta_u: Tensor, beta_a: Tensor, iterations: int
) -> tuple[Tensor, Tensor]:
    """Votes [I, N, E, J], as a batched product leaves them: no copy, and every sum runs across vectors."""
    votes = torch.bmm(u.transpose(0, 1).flatten(1, 2), weight.permute(0, 2, 3, 1).flatten(2))
    votes, a = votes.view(u.shape[1], len(u), SIDE * SIDE, -1), a.T[:, :, None].contiguous()
    weights = a
    for iteration in range(iterations):
        count = weights.sum(0)
        shares = (weights / (count + EPSILON))[:, :, None]
        v = (shares * votes).sum(0)
        squares = (votes - v).square()
        variance = (shares * squares).sum(0) + EPSILON
        log_deviation = variance.log().sum(1) / 2
        evidence = _evidence(count, log_deviation, beta_u, beta_a, iteration)
        if iteration < iterations - 1:
            prior = F.logsigmoid(evidence) - log_deviation
            weights = a * (prior - (squares * (0.5 / variance)).sum(2)).softmax(2)
    return v.mT, evidence.sigmoid()


def moments(
    u: Tensor, a: Tensor, weight: Tensor, beta_u: Tensor, beta_a: Tensor, iterations: int
) -> tuple[Tensor, Tensor]:
    """The votes and their squares [N, J, I, 2E], so that each step is one batched product. It cancels."""
    votes = torch.einsum("nipk,ijkq->njipq", u, weight).flatten(3)
    powers, a = torch.cat([votes, votes.square()], 3), a[:, None]
    weights = a.expand(votes.shape[:3])
    for iteration in range(iterations):
        count = weights.sum(2)
        v, mean_square = ((weights[:, :, None] @ powers)[:, :, 0] / (count[..., None] + EPSILON)).chunk(2, 2)
        variance = (mean_square - v.square()).relu() + EPSILON
        log_deviation = variance.log().sum(2) / 2
        evidence = _evidence(count, log_deviation, beta_u, beta_a, iteration)
        if iteration < iterations - 1:
            prior = F.logsigmoid(evidence) - log_deviation - (v.square() / variance).sum(2) / 2
            factors = torch.cat([v / variance, -0.5 / variance], 2)
            weights = a * (prior[..., None] + (factors[:, :, None] @ powers.mT)[:, :, 0]).softmax(1)
    return v, evidence.sigmoid()


FORMS: dict[str, Form] = {"einsum": einsum, "outputs-last": outputs_last, "moments": moments}
