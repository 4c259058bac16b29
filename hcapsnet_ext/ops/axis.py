"""What the squash and the softmax share: a kernel along any one axis of a tensor, which is not moved."""

from typing import Any

import torch
from torch import Tensor

from hcapsnet_ext.runtime import binary
from hcapsnet_ext.runtime.checks import check_float, expect, kernel_dtypes
from hcapsnet_ext.runtime.mapping import Mapped, mapped_first
from hcapsnet_ext.runtime.operators import Blank, Operator, Results, Run, allocate, zero_results


def describe(tensors: Any, dim: int) -> list[Blank]:
    """``tensors`` are the values and, in a backward pass, the result's gradient."""
    name, (values, *grad) = tensors._fields[0], tensors
    check_float(name, values)
    if not -values.dim() <= dim < 0:
        raise ValueError(f"dim must count an axis of {name} {list(values.shape)} from the end, got {dim}")
    if grad:
        expect("the gradient", grad[0], values.shape, kernel_dtypes(values.dtype), values.device)
    # Contiguous, unless the values are so only with that axis last, as channels-last ones are.
    is_moved = dim != -1 and values.movedim(dim, -1).is_contiguous()
    return [Blank(None if is_moved else values.shape, values.dtype)]


def prepare(name: str, tensors: Any, dim: int, **fields: Any) -> Run:
    (model,) = allocate(describe(tensors, dim), tensors[0])
    if not model.numel():
        return zero_results
    # Whatever the order of the axes, the memory is [outer, length, inner].
    length = model.shape[dim]
    inner = model.stride(dim) if length > 1 else 1
    fields.update(outer=model.numel() // (length * inner), length=length, inner=inner)
    kernel = binary.Kernel(name, model, fields, strided=("values", "grad", "result"))
    is_laid_out = [
        x.stride() == model.stride() or (x.is_contiguous() and model.is_contiguous()) for x in tensors
    ]

    def run(tensors: Any, results: Results) -> None:
        (result,) = results
        if not all(is_laid_out):
            tensors = [
                x if is_so else _copy_like(result, x) for x, is_so in zip(tensors, is_laid_out, strict=True)
            ]
        kernel(values=tensors[0], grad=tensors[1] if len(tensors) > 1 else None, result=result)

    return run


def _copy_like(model: Tensor, tensor: Tensor) -> Tensor:
    return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)


def map_rule(operator: Operator, size: int, dims: Any, tensors: Any, options: Any) -> Mapped:
    """``dim`` counts from the end, so the mapped axis can go in front."""
    moved = tensors._make(mapped_first(x, dim, size) for x, dim in zip(tensors, dims, strict=True))
    return operator.dispatch(moved, options), (0,)
