"""What a script gives to the harness: one problem, its inputs, and the ways of computing it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

OURS, OTHER, COMPILED = "hcapsnet", "other checkout", "compiled-"
TRAINING, INFERENCE = PASSES = ("forward+backward", "forward")

Form = Callable[..., Any]  # Called as form(*samples, *parameters, **constants). Returns a tensor or a tuple.
Step = Callable[[], tuple[Tensor, ...]]


class Inputs(NamedTuple):
    """The first axis of everything but the parameters is the batch."""

    samples: tuple[Tensor, ...]  # get gradients
    parameters: tuple[Tensor, ...]  # get gradients
    constants: dict[str, Tensor]
    upstream: tuple[Tensor, ...]  # the gradients of the first outputs

    def converted(self, dtype: torch.dtype, rows: slice = slice(None)) -> "Inputs":
        """Those rows of the batch, in another dtype."""

        def convert(tensor: Tensor) -> Tensor:
            return tensor[rows].to(dtype) if tensor.is_floating_point() else tensor[rows]

        return Inputs(
            tuple(map(convert, self.samples)),
            tuple(parameter.to(dtype) for parameter in self.parameters),
            {name: convert(tensor) for name, tensor in self.constants.items()},
            tuple(map(convert, self.upstream)),
        )


@dataclass(frozen=True)
class Case:
    """One row of a table. It must be picklable, so that a worker process can time another checkout."""

    name: str
    group: str  # the title of its table
    sizes: str
    batch: int
    votes: int  # the numbers in its votes tensor
    make_inputs: Callable[[torch.device], Inputs]  # seeded, in float32
    forms: dict[str, Form]  # by contender. One whose name starts with COMPILED must be a `partial`.
    definition: Form | None  # gives the truth in float64. None if the case computes nothing.
    yardstick: Form | None = None  # whose error ours may be a few times; by default the definition
    independent_samples: bool = True  # if so, the truth is worked out a few samples at a time
    beside: str = ""  # a case of the same group, by whose time ours is divided
    numbers_needed: dict[str, int] = field(default_factory=dict)  # generous guesses at baselines' memory
    least_work: dict[str, tuple[int, int]] = field(default_factory=dict)  # by pass: operations, numbers moved
    budget_share: float = 1


def compiled(form: Any) -> Form:
    """A `partial`, with its function under torch.compile."""
    # Naming the thread count puts it in the disk cache's key, so that code generated for one thread is never
    # timed on several.
    options: dict[str, Any] = {"cpp.threads": torch.get_num_threads()}
    function = torch.compile(form.func, fullgraph=True, dynamic=False, options=options)
    return partial(function, *form.args, **form.keywords)


def make_step(form: Form, inputs: Inputs, pass_name: str) -> Step:
    """A call that returns the outputs and, in training, the gradients of the samples and the parameters."""
    leaves = [tensor.detach().requires_grad_() for tensor in (*inputs.samples, *inputs.parameters)]

    def forward() -> tuple[Tensor, ...]:
        outputs = form(*leaves, **inputs.constants)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def training() -> tuple[Tensor, ...]:
        outputs = forward()
        return outputs + torch.autograd.grad(outputs[: len(inputs.upstream)], leaves, inputs.upstream)

    def inference() -> tuple[Tensor, ...]:
        with torch.no_grad():
            return forward()

    return training if pass_name == TRAINING else inference
