"""Results are checked against float64 before they are timed."""

import torch
from torch import Tensor

from harness.case import TRAINING, Case, Form, Inputs, make_step

# Relative errors that pass outright. A larger one must be close to plain PyTorch's own, since many
# iterations amplify anyone's rounding.
USUAL_ERROR = {"float32": 2e-5, "tf32": 3e-3, "fp16": 3e-3, "bf16": 2e-2}
TIMES_PYTORCHS_ERROR = 3
_VOTES_AT_ONCE = 2**21


def _in_slices(form: Form, case: Case, inputs: Inputs, dtype: torch.dtype) -> list[Tensor]:
    """The outputs and gradients, a few samples at a time, so that the votes of any shape fit in memory."""
    # Each slice makes a gradient for the weight, so slices with fewer votes than that would only be slower.
    at_once = max(_VOTES_AT_ONCE, *(parameter.numel() for parameter in inputs.parameters))
    size = max(1, at_once * case.batch // case.votes) if case.independent_samples else case.batch
    slices, sums = [], [torch.zeros_like(parameter, dtype=torch.float64) for parameter in inputs.parameters]
    for start in range(0, case.batch, size):
        results = make_step(form, inputs.converted(dtype, slice(start, start + size)), TRAINING)()
        slices.append([result.detach() for result in results[: -len(sums)]])
        for total, gradient in zip(sums, results[-len(sums) :], strict=True):
            total += gradient
    return [*map(torch.cat, zip(*slices, strict=True)), *sums]


class Truth:
    """The definition's float64 results for a case's inputs."""

    def __init__(self, definition: Form, case: Case, inputs: Inputs, precision: str) -> None:
        self._case, self._inputs, self._precision = case, inputs, precision
        self._yardstick = case.yardstick or definition
        self._results = _in_slices(definition, case, inputs, torch.float64)

    def error(self, results: list[Tensor]) -> float:
        """The largest |result - truth| / |truth| among the outputs and any gradients. It passes NaN on."""
        pairs = zip(results, self._results, strict=False)
        return torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max().item()

    def accepts(self, error: float) -> bool:
        if error <= USUAL_ERROR[self._precision]:
            return True
        plain = _in_slices(self._yardstick, self._case, self._inputs, self._inputs.samples[0].dtype)
        return error <= TIMES_PYTORCHS_ERROR * self.error(plain)
