"""Results are checked against float64 before they are timed."""

import torch
from torch import Tensor

from routing_benchmark.contenders import OURS, PASSES, Form, make_form, make_steps
from routing_benchmark.shapes import Inputs, Shape

# Relative errors that pass outright. A larger one must be close to plain PyTorch's own, since many
# iterations amplify anyone's rounding.
USUAL_ERROR = {"float32": 2e-5, "tf32": 3e-3, "fp16": 3e-3, "bf16": 2e-2}
TIMES_PYTORCHS_ERROR = 3
_VOTES_AT_ONCE = 2**21


def _in_slices(form: Form, shape: Shape, inputs: Inputs, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """v and both gradients, a few samples at a time, so that the votes of any shape fit in memory."""
    size = max(shape.in_dim, _VOTES_AT_ONCE * shape.batch // shape.votes)
    weight, grad_weight = inputs.weight.to(dtype), torch.zeros_like(inputs.weight, dtype=torch.float64)
    outputs, grad_inputs = [], []
    for start in range(0, shape.batch, size):
        rows = slice(start, start + size)
        part = Inputs(
            inputs.u[rows].to(dtype),
            weight,
            None if inputs.logits is None else inputs.logits[rows].to(dtype),
            None if inputs.mask is None else inputs.mask[rows],
            inputs.grad_v[rows].to(dtype),
        )
        v, grad_u, grad_part = make_steps(form, shape, part)[PASSES[0]]()
        outputs.append(v)
        grad_inputs.append(grad_u)
        grad_weight += grad_part
    return torch.cat(outputs), torch.cat(grad_inputs), grad_weight


class Truth:
    """The reference's float64 results for some inputs."""

    def __init__(self, shape: Shape, inputs: Inputs, precision: str) -> None:
        self._shape, self._inputs, self._precision = shape, inputs, precision
        self._results = _in_slices(make_form(OURS, "reference"), shape, inputs, torch.float64)

    def error(self, results: tuple[Tensor, ...]) -> float:
        """The largest |result - truth| / |truth| among v and any gradients. NaN if one holds a NaN."""
        errors = [
            (got - want).norm() / want.norm() for got, want in zip(results, self._results, strict=False)
        ]
        return torch.stack(errors).max().item()

    def accepts(self, error: float) -> bool:
        if error <= USUAL_ERROR[self._precision]:
            return True
        plain = _in_slices(make_form("einsum", "reference"), self._shape, self._inputs, self._inputs.u.dtype)
        return error <= TIMES_PYTORCHS_ERROR * self.error(plain)
