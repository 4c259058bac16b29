"""The blocks on checked arguments: by the kernels where each pair has a matrix, else as matrix products.

A weight that inputs or outputs share moves outside the sum, and so does a coupling that samples share.
What is left has no votes in it, and torch's own products are the fastest way to do it.
"""

import math

import torch
from torch import Tensor

from hcapsnet_ext.ops.votes.checks import Sizes
from hcapsnet_ext.ops.votes.operator import Options, Slots, products
from hcapsnet_ext.runtime.precision import widen, without_autocast


def flattened(tensor: Tensor, batch: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
    """Broadcast to [*batch, *shape], with the batch axes as one."""
    # The number of axes comes first: comparing unrelated sizes would constrain a dynamic batch.
    if tensor.dim() != len(batch) + len(shape) or tensor.shape != (*batch, *shape):
        # Widened, so that the gradient is summed before it is rounded.
        tensor = widen(tensor).expand(*batch, *shape)
    return tensor if len(batch) == 1 else tensor.reshape(math.prod(batch), *shape)


def _in_rows(u: Tensor, weight: Tensor, sizes: Sizes, matrix_pose: bool) -> tuple[Tensor, Tensor]:
    """u as [B, I, R, D] and the weight as [I or 1, J or 1, E, D]. Each row of a pose is a vector times Mᵀ."""
    rows = weight.shape[-1] if matrix_pose else 1
    u = u.reshape(math.prod(sizes.batch), sizes.in_capsules, rows, weight.shape[-1])
    return u, weight.transpose(-1, -2) if matrix_pose else weight


def _is_dense(weight: Tensor, sizes: Sizes) -> bool:
    return weight.shape[0] != 1 and weight.shape[1] == sizes.out_capsules


def _product(equation: str, first: Tensor, second: Tensor) -> Tensor:
    with without_autocast(first):
        return torch.einsum(equation, widen(first), widen(second))


def _repays_passes_over_the_weight(sizes: Sizes) -> bool:
    """What samples share can go into the weight, for one plain matrix product. That costs passes over it."""
    # A compiler fuses those passes, and a comparison would constrain its dynamic batch.
    return len(sizes.batch) > 0 and (torch.compiler.is_compiling() or math.prod(sizes.batch) > 256)


def _is_ready(weight: Tensor, third: Tensor, sizes: Sizes, matrix_pose: bool) -> bool:
    """Whether the kernel takes u as it is, and a tensor of three axes if it needs no broadcast.

    Each view would cost a small call as much as its kernel does.
    """
    return len(sizes.batch) == 1 and third.dim() == 3 and not matrix_pose and _is_dense(weight, sizes)


def transform(
    u: Tensor, weight: Tensor, c: Tensor, sizes: Sizes, matrix_pose: bool, dtype: torch.dtype
) -> Tensor:
    pairs = (sizes.in_capsules, sizes.out_capsules)
    if _is_ready(weight, c, sizes, matrix_pose):
        plane = flattened(c, sizes.batch, pairs)
        return products(Slots(plane, None, u, weight), Options("capsules", dtype))[1]
    u, weight = _in_rows(u, weight, sizes, matrix_pose)
    if _is_dense(weight, sizes) and c.dim() <= 2 and _repays_passes_over_the_weight(sizes):
        s = _product("bird,ijed->bjre", u, widen(c).expand(pairs)[..., None, None] * weight)
    else:
        plane = flattened(c, sizes.batch, pairs)
        if _is_dense(weight, sizes):
            s = products(Slots(plane, None, u, weight), Options("capsules", dtype))[1]
        elif weight.shape[0] != 1:
            s = _product("bij,bire->bjre", plane, _product("bird,ied->bire", u, weight[:, 0]))
        else:
            s = _product("bjrd,jed->bjre", _product("bij,bird->bjrd", plane, u), weight[0])
    return s.to(dtype).contiguous().view(*sizes.batch, sizes.out_capsules, sizes.out_dim)


def agreement(
    u: Tensor, weight: Tensor, x: Tensor, sizes: Sizes, matrix_pose: bool, dtype: torch.dtype
) -> Tensor:
    x = flattened(x, sizes.batch, (sizes.out_capsules, sizes.out_dim))
    if _is_ready(weight, x, sizes, matrix_pose):
        return products(Slots(None, x, u, weight), Options("plane", dtype))[0]
    u, weight = _in_rows(u, weight, sizes, matrix_pose)
    x = x.unflatten(-1, (u.shape[2], weight.shape[2]))
    if _is_dense(weight, sizes):
        plane = products(Slots(None, x, u, weight), Options("plane", dtype))[0]
    elif weight.shape[0] != 1:
        plane = _product("bire,bjre->bij", _product("bird,ied->bire", u, weight[:, 0]), x)
    else:
        plane = _dot_products(u, _product("bjre,jed->bjrd", x, weight[0]))
    return plane.to(dtype).contiguous().view(*sizes.batch, sizes.in_capsules, sizes.out_capsules)


def _dot_products(u: Tensor, probes: Tensor) -> Tensor:
    # A CPU's matrix product is several times slower if its result's rows are short.
    is_wide = u.shape[3] > probes.shape[1]
    return _product("bjrd,bird->bji", probes, u).mT if is_wide else _product("bird,bjrd->bij", u, probes)


def summed_agreement(u: Tensor, weight: Tensor, x: Tensor, sizes: Sizes) -> Tensor:
    """The agreement [I, J], summed over the batch, in the type of the arithmetic."""
    batch = math.prod(sizes.batch)
    if _is_dense(weight, sizes) and not _repays_passes_over_the_weight(sizes):
        plane = agreement(u, weight, x, sizes, False, widen(u).dtype)
        return plane.reshape(batch, sizes.in_capsules, sizes.out_capsules).sum(0)
    u, x = u.reshape(batch, *u.shape[-2:]), x.reshape(batch, *x.shape[-2:])
    if _is_dense(weight, sizes):
        return (_product("bid,bje->ijed", u, x) * weight).sum((2, 3))
    if weight.shape[0] != 1:
        return _product("bie,bje->ij", _product("bid,ied->bie", u, weight[:, 0]), x)
    return _product("bid,bjd->ij", u, _product("bje,jed->bjd", x, weight[0]))


def squared_lengths(u: Tensor, weight: Tensor, sizes: Sizes, matrix_pose: bool, dtype: torch.dtype) -> Tensor:
    u, weight = _in_rows(u, weight, sizes, matrix_pose)
    if weight.shape[0] == 1:  # then each input is a sample of its own
        u = u.flatten(0, 1)[:, None]
    plane = products(Slots(None, None, u, weight, u, weight), Options("plane", dtype))[0]
    return plane.view(*sizes.batch, sizes.in_capsules, sizes.out_capsules)
