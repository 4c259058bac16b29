"""Each of the library's six routings as a case for the harness, with its reference as the baseline."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from harness.case import OURS, Case, Inputs
from routing_benchmark.shapes import Shape, make_inputs
from torch import Tensor

import hcapsnet_ext

ROUTINGS = ("dynamic", "em", "kmeans", "attention", "inverted", "self")
REFERENCE = "reference"


def library(function: str, *tensors: Tensor, **options: Any) -> Any:
    """Call a public function. Unlike the function itself, this unpickles beside any checkout."""
    return getattr(hcapsnet_ext, function)(*tensors, **options)


def routing_case(routing: str, shape: Shape, backend: str = "native", **options: Any) -> Case:
    """One of ROUTINGS at a shape, which gives the case its name and group. The options are the function's."""
    if routing not in ("attention", "self"):
        options["iterations"] = shape.iterations
    if "detach" in shape.options:
        options["detach"] = True
    matrix_pose = routing == "em" and options.get("matrix_pose", True)
    if matrix_pose:
        shape = replace(shape, in_dim=16, out_dim=16)
    form = partial(library, f"{routing}_routing", **options)
    reference = partial(form, backend=REFERENCE)
    return Case(
        shape.name,
        shape.group,
        shape.describe(),
        shape.batch,
        shape.votes,
        partial(_make_inputs, routing, shape, matrix_pose),
        {OURS: partial(form, backend=backend), REFERENCE: reference},
        reference,
        independent_samples=not options.get("batch_mean"),
        numbers_needed={REFERENCE: shape.votes * (2 * shape.iterations + 4)},
    )


def _make_inputs(routing: str, shape: Shape, matrix_pose: bool, device: torch.device) -> Inputs:
    """Dynamic routing's inputs, and what else the routing takes."""
    (u,), (weight,), constants, (grad_v,) = inputs = make_inputs(shape, device)
    if routing in ("dynamic", "kmeans"):
        return inputs
    normal = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(1))
    pairs = (shape.inputs, shape.outputs)
    if routing == "attention":
        return inputs._replace(parameters=(weight, 0.01 * normal(pairs)))
    if routing == "inverted":
        return inputs._replace(parameters=(weight, 1 + 0.1 * normal(shape.out_dim), normal(shape.out_dim)))
    samples, upstream = (u, normal(u.shape[:2]).sigmoid()), (grad_v, normal(grad_v.shape[:2]))
    if routing == "self":
        return Inputs(samples, (weight, normal(*pairs, shape.in_dim), normal(pairs)), constants, upstream)
    weight = normal(*pairs, 4, 4) / 2 if matrix_pose else weight
    return Inputs(samples, (weight, normal(shape.outputs) / 4, normal(shape.outputs)), constants, upstream)
