"""The parts of the operators' vmap rules. ``call`` takes an operator's tensors and returns its results."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

Mapped = tuple[tuple[Tensor, ...], tuple[int | None, ...]]  # the results, and their mapped axes


def mapped_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """An argument with the mapped axis in front, whether it had one or not."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def map_as_batch(
    call: Callable[[Any], Any],
    size: int,
    dims: Any,
    tensors: Any,
    per_sample: Collection[str],
    given: Sequence[bool],
) -> Mapped:
    """One call, in which the mapped axis joins the batch of the tensors named in ``per_sample``.

    ``given`` marks the results that the caller gets. The others come back empty.
    """
    merged = {}
    for name in per_sample:
        if (tensor := getattr(tensors, name)) is not None:
            mapped = mapped_first(tensor, getattr(dims, name), size)
            batch, merged[name] = mapped.shape[:2], mapped.flatten(0, 1)
    results = call(tensors._replace(**merged))
    return _with_dims(lambda at: results[at].unflatten(0, batch), results[0], given)


def map_one_by_one(
    call: Callable[[Any], Any], size: int, dims: Any, tensors: Any, given: Sequence[bool]
) -> Mapped:
    """A call for each index of the mapped axis."""

    def select(value: Any, dim: int | None, index: int) -> Any:
        if dim is None:
            return value
        # An empty axis needs one call all the same, for the shapes of the results.
        return value.select(dim, index) if size else value.new_zeros(value.movedim(dim, 0).shape[1:])

    rows = [
        call(tensors._make(select(value, dim, index) for value, dim in zip(tensors, dims, strict=True)))
        for index in range(max(size, 1))
    ]
    return _with_dims(lambda at: torch.stack([row[at] for row in rows])[:size], rows[0][0], given)


def _with_dims(result_at: Callable[[int], Tensor], like: Tensor, given: Sequence[bool]) -> Mapped:
    results = tuple(result_at(at) if is_given else like.new_empty((0,)) for at, is_given in enumerate(given))
    return results, tuple(0 if is_given else None for is_given in given)
