"""Dynamic routing on the building blocks, for what the fused kernels lack and for second derivatives."""

import math

import torch
from torch import Tensor

from hcapsnet_ext.ops import softmax, squash
from hcapsnet_ext.ops.dynamic.call import Rule, Tensors
from hcapsnet_ext.ops.votes import blocks
from hcapsnet_ext.ops.votes.checks import Sizes
from hcapsnet_ext.reference.blocks import SHORTEST_IN_A_COSINE, clamped_length, direction
from hcapsnet_ext.reference.dynamic import activated_by_function, coupled_by_function, mean_over_batch
from hcapsnet_ext.runtime.checks import SOFTMAX_AXES
from hcapsnet_ext.runtime.precision import widen


def route(tensors: Tensors, options: Rule, sizes: Sizes, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """v, and the last coupling in the type of the arithmetic, which may lack the batch axes."""
    u, weight, bias, logits, input_mask, output_mask = tensors
    early_mask = None if options.mask_after_softmax else input_mask
    u, weight = widen(u), None if weight is None else widen(weight)
    if early_mask is not None:
        u = torch.where(early_mask[..., None, None] if weight is None else early_mask[..., None], u, 0)
    if output_mask is not None and weight is None:
        u = torch.where(output_mask[..., None, :, None], u, 0)
    of_softmax = softmax.Options(SOFTMAX_AXES[options.softmax_over], options.leaky)
    pairs = u.new_zeros(sizes.in_capsules, sizes.out_capsules)
    logits = initial = pairs if logits is None else pairs + logits
    early = (u.detach(), None if weight is None else weight.detach()) if options.detach else (u, weight)
    takes_cosines = options.similarity == "cosine" and options.iterations > 1
    lengths = _vote_lengths(*early, sizes) if takes_cosines else None

    for iteration in range(options.iterations):
        last = iteration == options.iterations - 1
        votes = (u, weight) if last else early
        if options.coupling is None:
            coupling = softmax.softmax_coupling(logits, early_mask, output_mask, of_softmax)
        else:
            of_samples = logits.expand(*sizes.batch, *pairs.shape)
            coupling = coupled_by_function(options.coupling, of_samples, early_mask, output_mask)
        if input_mask is not None and options.mask_after_softmax:
            coupling = torch.where(input_mask[..., None], coupling, 0)
        s = _transform(*votes, coupling, sizes)
        if bias is not None:
            s = s + bias
        if output_mask is not None:
            s = torch.where(output_mask[..., None], s, 0)
        if last:
            break
        probes = direction(s) if takes_cosines else _activated(s, options, output_mask, dtype)
        probes = probes.detach() if options.detach == "agreement" else probes
        agreement = _agreement(*votes, probes, lengths, sizes, options.batch_mean)
        logits = (logits if options.accumulate else initial) + agreement
    v = s if options.activation is None else _activated(s, options, output_mask, dtype)
    return v.to(dtype), coupling


def _activated(s: Tensor, options: Rule, output_mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    if callable(options.activation):
        return activated_by_function(options.activation, s, output_mask, dtype)
    return squash.squash(s, squash.Options(options.activation or "squash", options.squash_k, options.eps, -1))


def _vote_lengths(u: Tensor, weight: Tensor | None, sizes: Sizes) -> Tensor:
    if weight is None:
        squares = (u * u).sum(-1)
    else:  # Outputs that share their weights have the same votes.
        squares = blocks.squared_lengths(
            u, weight, sizes._replace(out_capsules=weight.shape[1]), False, u.dtype
        )
    return clamped_length(squares, SHORTEST_IN_A_COSINE)


def _transform(u: Tensor, weight: Tensor | None, coupling: Tensor, sizes: Sizes) -> Tensor:
    if weight is None:
        return (coupling[..., None] * u).sum(-3)
    return blocks.transform(u, weight, coupling, sizes, False, u.dtype)


def _agreement(
    u: Tensor, weight: Tensor | None, probes: Tensor, lengths: Tensor | None, sizes: Sizes, batch_mean: bool
) -> Tensor:
    """Each vote's dot product with its output's probe, divided by the vote's length if that is given."""
    if weight is None:
        plane = (u * probes[..., None, :, :]).sum(-1)
    elif batch_mean and lengths is None:
        return blocks.summed_agreement(u, weight, probes, sizes) / max(math.prod(sizes.batch), 1)
    else:
        plane = blocks.agreement(u, weight, probes, sizes, False, u.dtype)
    plane = plane if lengths is None else plane / lengths
    return mean_over_batch(plane) if batch_mean else plane
