"""Takes a routing call from the user's shapes to the fused kernels, the blocks or the reference."""

from typing import Any, NamedTuple

import torch

from hcapsnet_ext import reference
from hcapsnet_ext.ops.dynamic import composed, operator
from hcapsnet_ext.ops.dynamic.call import Options, Pass, Rule, Tensors
from hcapsnet_ext.ops.dynamic.checks import (
    check_given_votes,
    check_tensors,
    checked_options,
    fuses_batch_mean,
    kernel_options,
)
from hcapsnet_ext.ops.votes.blocks import flattened
from hcapsnet_ext.ops.votes.checks import Sizes
from hcapsnet_ext.runtime import cache
from hcapsnet_ext.runtime.backend import runs_natively, unsupported_size
from hcapsnet_ext.runtime.precision import result_dtype
from hcapsnet_ext.runtime.tracing import is_making_a_program


class Checked(NamedTuple):
    """What follows from a call's shapes and options."""

    sizes: Sizes
    options: Rule
    dtype: torch.dtype  # of the results
    too_large: str
    fused: Options | None  # None if the fused kernels cannot run the call
    is_stored: bool  # in a program that may be moved to another device, and mostly serves inference


@cache.by_shapes
def check_routing(tensors: Tensors, options: Rule) -> Checked:
    return _checked(tensors, check_tensors(tensors), options)


@cache.by_shapes
def check_vote_routing(tensors: Tensors, options: Rule) -> Checked:
    return _checked(tensors, check_given_votes(tensors), options)


def _checked(tensors: Tensors, sizes: Sizes, options: Rule) -> Checked:
    options, is_stored = checked_options(options), is_making_a_program()
    too_large = unsupported_size(sizes.in_capsules, sizes.out_capsules, sizes.in_dim, sizes.out_dim)
    fused = kernel_options(tensors, options)
    if fused is not None and fused.batch_mean:
        if _zeros_serve_as_mask(fused):
            tensors = tensors._replace(input_mask=None)
        if is_stored or not fuses_batch_mean(tensors, fused):
            fused = None
    return Checked(sizes, options, result_dtype(tensors.u), too_large, fused, is_stored)


def _zeros_serve_as_mask(options: Options) -> bool:
    """An input of zeros changes nothing where each input has a softmax of its own."""
    return options.softmax_over == "outputs" and not options.mask_after_softmax


def route(tensors: Tensors, checked: Checked, backend: str) -> Any:
    """v, or (v, coupling)."""
    sizes, options, dtype, too_large, fused, is_stored = checked
    if not runs_natively(tensors.u, backend, too_large):
        return _run_reference(tensors, options)
    batch, inputs, _, outputs, out_dim = sizes
    if fused is None:
        v, coupling = composed.route(tensors, options, sizes, dtype)
        if not options.return_coupling:
            return v
        return v, coupling.expand(*batch, inputs, outputs).to(dtype).contiguous()

    if fused.batch_mean and tensors.input_mask is not None:  # the kernel's samples share their couplings
        tensors = tensors._replace(
            u=torch.where(tensors.input_mask[..., None], tensors.u, 0), input_mask=None
        )
    kept = Pass(dtype, False, True) if is_stored else operator.pass_for_autograd(tensors, fused, dtype)
    v, coupling = operator.forward(_canonical(tensors, sizes), fused, kept)
    if len(batch) != 1:
        v = v.view(*batch, outputs, out_dim)
        coupling = coupling.view(*batch, inputs, outputs) if options.return_coupling else coupling
    return (v, coupling) if options.return_coupling else v


def _canonical(tensors: Tensors, sizes: Sizes) -> Tensors:
    u, weight, bias, logits, input_mask, output_mask = tensors
    batch, inputs, _, outputs, _ = sizes
    if logits is None and input_mask is None and output_mask is None and len(batch) == 1:
        return tensors
    if weight is not None and weight.shape[0] != 1 and weight.shape[1] != outputs:
        weight = flattened(weight, (inputs,), (outputs, *weight.shape[2:]))
    return Tensors(
        u if len(batch) == 1 else flattened(u, batch, u.shape[len(batch) :]),
        weight,
        bias,
        None if logits is None else flattened(logits, batch, (inputs, outputs)),
        None if input_mask is None else flattened(input_mask, batch, (inputs,)),
        None if output_mask is None else flattened(output_mask, batch, (outputs,)),
    )


def _run_reference(tensors: Tensors, options: Rule) -> Any:
    u, weight, *extras = tensors
    keywords: dict[str, Any] = dict(
        zip((*Tensors._fields[2:], *Rule._fields), (*extras, *options), strict=True)
    )
    return (
        reference.route_votes(u, **keywords)
        if weight is None
        else reference.dynamic_routing(u, weight, **keywords)
    )
