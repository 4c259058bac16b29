"""One operator for every product of the votes: the partial derivatives of a form that is linear in each slot.

    T = Σ plane[b, i, j] · capsules[b, j, r, e] · weight[i, j, e, d] · u[b, i, r, d]

The derivative by the capsules is the transform, and that by the plane is the agreement. For the votes'
lengths, a second set of votes, other_weight · other_u, takes the capsules' place. A derivative of a result is
again a derivative of T, with the upstream gradient in that result's slot, so the operator serves every order.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hcapsnet_ext.runtime import binary
from hcapsnet_ext.runtime.backend import MAX_CAPSULE_DIM, check_sizes
from hcapsnet_ext.runtime.checks import expect, kernel_dtypes
from hcapsnet_ext.runtime.mapping import Mapped, map_as_batch, map_one_by_one
from hcapsnet_ext.runtime.operators import Blank, Operator, Results, Run, zero_results
from hcapsnet_ext.runtime.precision import arithmetic


class Slots(NamedTuple):
    plane: Tensor | None = None
    capsules: Tensor | None = None
    u: Tensor | None = None
    weight: Tensor | None = None
    other_u: Tensor | None = None
    other_weight: Tensor | None = None


class Options(NamedTuple):
    wanted: str  # the slots to differentiate by, with spaces between
    dtype: torch.dtype  # of a result whose slot is empty


# R counts the rows of a matrix pose, which share their weight and their coupling. Vectors may leave it out.
_AXES = dict(zip(Slots._fields, ("BIJ", "BJRE", "BIRD", "IJED", "BIRD", "IJED"), strict=True))
_PLACES = {name: at for at, name in enumerate(Slots._fields)}
_FORMS = ({"plane", "capsules", "u", "weight"}, {"plane", "u", "weight", "other_u", "other_weight"})
_MIRROR = {"u": "other_u", "weight": "other_weight", "other_u": "u", "other_weight": "weight"}
_PER_SAMPLE = [name for name, axes in _AXES.items() if "B" in axes]

Named = dict[str, Tensor]


def _present(tensors: Sequence[Tensor | None]) -> Named:
    return {name: tensor for name, tensor in zip(Slots._fields, tensors, strict=True) if tensor is not None}


def _axes(slots: Named) -> dict[str, str]:
    has_rows = any(tensor.dim() > 3 for name, tensor in slots.items() if "R" in _AXES[name])
    return _AXES if has_rows else {name: axes.replace("R", "") for name, axes in _AXES.items()}


def _sizes(slots: Named) -> dict[str, int]:
    sizes, axes = {"R": 1}, _axes(slots)
    for name, tensor in slots.items():
        if tensor.dim() != len(axes[name]):
            raise ValueError(f"{name} must have shape [{', '.join(axes[name])}], got {list(tensor.shape)}")
        sizes.update(zip(axes[name], tensor.shape, strict=True))
    return sizes


def _describe(tensors: Slots, options: Options) -> list[Blank | None]:
    slots, wanted, dtype = _present(tensors), options.wanted.split(), options.dtype
    if not wanted or any({*slots, name} not in _FORMS for name in wanted):
        raise ValueError(f"cannot make the products {wanted} from {list(slots)}")
    if dtype not in kernel_dtypes(dtype):
        raise TypeError(f"cannot make products of type {dtype}")
    sizes, device = _sizes(slots), next(iter(slots.values())).device
    shapes = {name: [sizes[axis] for axis in axes] for name, axes in _axes(slots).items()}
    for name, tensor in slots.items():
        expect(name, tensor, shapes[name], kernel_dtypes(dtype), device)
    return [
        Blank(shape, slots[name].dtype if name in slots else dtype) if name in wanted else None
        for name, shape in shapes.items()
    ]


def _prepare(tensors: Slots, options: Options) -> Run:
    slots = _present(tensors)
    sizes = _sizes(slots)
    if not math.prod(sizes.values()):
        return zero_results
    check_sizes(sizes["I"], sizes["J"], sizes["D"], sizes["E"])
    is_too_wide = sizes["R"] * max(sizes["D"], sizes["E"]) > MAX_CAPSULE_DIM
    launch = (_row_by_row if is_too_wide else _launcher)(next(iter(slots.values())), sizes, options.dtype)
    return _with_other_votes(launch) if "other_" in options.wanted else launch


def _launcher(like: Tensor, sizes: dict[str, int], dtype: torch.dtype) -> Run:
    names = ("batch", "inputs", "outputs", "rows", "in_dim", "out_dim")
    fields = {name: sizes[axis] for name, axis in zip(names, "BIJRDE", strict=True)}
    kernel = binary.Kernel("vote_products", like, fields, precision=dtype)

    def launch(tensors: Any, results: Results) -> None:
        plane, capsules, u, weight, other_u, other_weight = tensors
        kernel(
            plane=plane, capsules=capsules, u=u, weight=weight, other_u=other_u, other_weight=other_weight,
            by_plane=results[0], by_capsules=results[1], by_u=results[2], by_weight=results[3],
        )  # fmt: skip

    return launch


def _with_other_votes(launch: Run) -> Run:
    """The kernel differentiates by the first set of votes, so the second has its turn in that place."""

    def run(tensors: Any, results: Results) -> None:
        slots, own = _present(tensors), _present(results)
        others = {_MIRROR[name]: own.pop(name) for name in ("other_u", "other_weight") if name in own}
        if own:
            launch(tensors, results)
        is_symmetric = all(
            name in slots and slots[name] is slots.get(mirror) for name, mirror in _MIRROR.items()
        )
        if is_symmetric and others.keys() <= own.keys():
            for name, result in others.items():
                result.copy_(own[name])
        else:
            launch(Slots(**{_MIRROR.get(name, name): x for name, x in slots.items()}), Slots(**others))

    return run


def _row_by_row(like: Tensor, sizes: dict[str, int], dtype: torch.dtype) -> Run:
    """For poses larger than a capsule may be: each of their rows becomes a sample."""
    batch, rows = sizes["B"], sizes["R"]
    sizes = {**sizes, "B": batch * rows, "R": 1}
    launch = _launcher(like, sizes, dtype)

    def by_row(name: str, tensor: Tensor) -> Tensor:
        if name == "plane":
            return tensor.repeat_interleave(rows, 0)
        return tensor.transpose(1, 2).flatten(0, 1) if "R" in _AXES[name] else tensor

    def run(tensors: Any, results: Results) -> None:
        wanted = {name: result for name, result in _present(results).items() if "other_" not in name}
        parts = {
            name: result.new_empty([sizes[axis] for axis in _AXES[name]], dtype=arithmetic(dtype))
            for name, result in wanted.items()
        }
        launch(Slots(**{name: by_row(name, x) for name, x in _present(tensors).items()}), Slots(**parts))
        for name, part in parts.items():
            if name == "plane":
                part = part.unflatten(0, (batch, rows)).sum(1)
            elif "R" in _AXES[name]:
                part = part.squeeze(2).unflatten(0, (batch, rows)).transpose(1, 2)
            wanted[name].copy_(part)

    return run


def _derivative(saved: Any, wanted: Any, upstream: Any, options: Options) -> Named:
    gradients: Named = {}
    for result in options.wanted.split():
        at = _PLACES[result]
        names = [name for name in wanted if name != result]
        if names and upstream[at] is not None:
            slots = Slots._make((*saved[:at], upstream[at], *saved[at + 1 :]))
            parts = products(slots, Options(" ".join(names), options.dtype))
            for name in names:
                part = parts[_PLACES[name]]
                gradients[name] = gradients[name] + part if name in gradients else part
    return gradients


def _map(size: int, dims: Slots, tensors: Slots, options: Options) -> Mapped:
    given = [name in options.wanted.split() for name in Slots._fields]

    def call(tensors: Slots) -> Results:
        return products.dispatch(tensors, options)

    if "weight" in options.wanted or dims.weight is not None or dims.other_weight is not None:
        return map_one_by_one(call, size, dims, tensors, given)
    return map_as_batch(call, size, dims, tensors, _PER_SAMPLE, given)


def _count_flops(tensors: Slots, options: Options) -> int:
    """Each result takes a product with the weight and one with the plane; a second set of votes, one more."""
    slots, wanted = _present(tensors), options.wanted.split()
    sizes = _sizes(slots)
    per_vote = len(wanted) * (sizes["D"] + 1) + (0 if "capsules" in {*slots, *wanted} else sizes["D"])
    return 2 * math.prod(sizes[axis] for axis in "BIJRE") * per_vote


products: Operator = Operator(
    """vote_products(
        Tensor? plane, Tensor? capsules, Tensor? u, Tensor? weight, Tensor? other_u, Tensor? other_weight,
        str wanted, ScalarType dtype, str build=""
    ) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)""",
    (Slots, Options),
    describe=_describe,
    prepare=_prepare,
    saves=lambda tensors, results: tensors,
    backward=_derivative,
    vmap=_map,
    flops=_count_flops,
)
