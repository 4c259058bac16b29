"""Dynamic routing on the building blocks, for what the fused kernels lack and for second derivatives."""

import math

import torch
from torch import Tensor

from hcapsnet_ext.ops import softmax, squash
from hcapsnet_ext.ops.dynamic.call import Rule, Tensors
from hcapsnet_ext.ops.votes import blocks
from hcapsnet_ext.ops.votes.checks import Sizes
from hcapsnet_ext.reference.dynamic import activated_by_function, coupled_by_function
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

    for iteration in range(options.iterations):
        last = iteration == options.iterations - 1
        is_cut = options.detach and not last
        votes = (u.detach() if is_cut else u, weight.detach() if is_cut and weight is not None else weight)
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
        if callable(options.activation):
            v = activated_by_function(options.activation, s, output_mask, dtype)
        elif last and options.activation is None:
            v = s
        else:
            v = squash.squash(
                s, squash.Options(options.activation or "squash", options.squash_k, options.eps, -1)
            )
        if not last:
            v = v.detach() if options.detach == "agreement" else v
            logits = (logits if options.accumulate else initial) + _agreement(
                *votes, v, sizes, options.batch_mean
            )
    return v.to(dtype), coupling


def _transform(u: Tensor, weight: Tensor | None, coupling: Tensor, sizes: Sizes) -> Tensor:
    if weight is None:
        return (coupling[..., None] * u).sum(-3)
    return blocks.transform(u, weight, coupling, sizes, False, u.dtype)


def _agreement(u: Tensor, weight: Tensor | None, v: Tensor, sizes: Sizes, batch_mean: bool) -> Tensor:
    samples = math.prod(sizes.batch)
    if weight is None:
        plane = (u * v[..., None, :, :]).sum(-1)
        if not batch_mean:
            return plane
        total = plane.reshape(samples, sizes.in_capsules, sizes.out_capsules).sum(0)
    elif batch_mean:
        total = blocks.summed_agreement(u, weight, v, sizes)
    else:
        return blocks.agreement(u, weight, v, sizes, False, u.dtype)
    return total / max(samples, 1)
