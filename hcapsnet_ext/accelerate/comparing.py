"""`compare`: checks a port made by hand, whose parameters may have other names and layouts."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from hcapsnet_ext.accelerate import isolation
from hcapsnet_ext.accelerate.differences import TOLERANCE, Difference, Outcome, largest_difference, outcome_of
from hcapsnet_ext.accelerate.finding import Call
from hcapsnet_ext.accelerate.isolation import cloned, map_tensors, tensors_in, widened
from hcapsnet_ext.accelerate.operations import InFloat64
from hcapsnet_ext.accelerate.pairing import Pairing
from hcapsnet_ext.accelerate.probing import is_mask
from hcapsnet_ext.accelerate.shrinking import with_batch

# The parameters' deviation, the inputs' deviation and the batch size.
_TRIALS = ((None, None, 2), (0.1, 0.3, 3), (0.5, 0.5, 1), (1.0, 1.0, 2), (3.0, 3.0, 3))


def compare(old: nn.Module, new: nn.Module, /, *example_args: Any, **example_kwargs: Any) -> float:
    """Check that two modules give the same outputs and gradients. Neither module is changed.

    Copies of both run in float64, in training and in evaluation, at several batch sizes: first with their
    own parameters, and then with random parameters and inputs of four magnitudes. A tensor may differ by
    1e-5 of its largest number.

    Args:
        old: The original layer or model.
        new: Its port, which takes the same arguments. Its parameters must hold the numbers of ``old``'s,
            in any layout and under any names, as they do after `from_weight`.
        example_args: The positional arguments of one call.
        example_kwargs: The keyword arguments of that call.

    Returns:
        The largest relative difference that was found.

    Raises:
        AssertionError: If the modules differ, with the largest difference and where it arose.
        ValueError: If ``old`` cannot run the example.

    Examples:
        >>> from hcapsnet_ext import RoutingCapsules
        >>> old = RoutingCapsules(6, 4, 3, 5)
        >>> new = RoutingCapsules.from_weight(old.weight.mT, "I J D E")
        >>> compare(old, new, torch.randn(2, 6, 4)) < 1e-12
        True
    """
    isolation.check_plain_module("old", old)
    isolation.check_plain_module("new", new)
    with isolation.leaving_no_trace(old, new), isolation.float64_by_default():
        old, new = isolation.float64_copy(old), isolation.float64_copy(new)
        example = Call.of(old, *map_tensors(widened, cloned((example_args, example_kwargs))))
        found = list(_differences(old, new, example))
    if not found:
        raise ValueError("old gives results that are not finite in every trial, so nothing could be compared")
    difference, where = max(found)
    if difference.size > TOLERANCE:
        raise AssertionError(f"{difference}, {where}")
    return difference.size


def _differences(old: nn.Module, new: nn.Module, example: Call) -> Iterator[tuple[Difference, str]]:
    try:
        resizes = _outcome_if_it_runs(isolation.copy_of(old), with_batch(example, 3)) is not None
        first = with_batch(example, 2) if resizes else example
        outputs, _, used = _outcome(old, first)
    except Exception as error:
        raise ValueError(f"old cannot run the example inputs: {type(error).__name__}: {error}") from error
    if not outputs:
        raise ValueError("old returns no tensor, so there is nothing to compare")
    pairing = Pairing(old, new, used, _new_outcome(new, first, "on the example").used)
    for (weights, inputs, batch), training in itertools.product(_TRIALS, (True, False)):
        isolation.seed(batch)
        call = _randomised(with_batch(example, batch) if resizes else example, inputs)
        where = "with their own parameters" if weights is None else f"with parameters of deviation {weights}"
        where += f" and a batch of {batch}" * resizes + (", in training" if training else ", in evaluation")
        if weights is not None:
            pairing.fill(weights)
        expected = _outcome_if_it_runs(old.train(training), call)
        if expected is not None and expected.is_finite():
            yield (
                largest_difference(
                    *pairing.aligned(expected, _new_outcome(new.train(training), call, where))
                ),
                where,
            )


def _randomised(call: Call, deviation: float | None) -> Call:
    if deviation is None:
        return call
    capsules = max(filter(torch.is_floating_point, tensors_in(call.arguments)), key=torch.numel, default=None)

    def random_like(tensor: Tensor) -> Tensor:
        if tensor is not capsules and is_mask(tensor):
            return tensor
        are_activations = tensor is not capsules and bool((tensor >= 0).all())
        return torch.rand_like(tensor) if are_activations else deviation * torch.randn_like(tensor)

    return Call(map_tensors(random_like, call.arguments), call.positional)


def _outcome(module: nn.Module, call: Call) -> Outcome:
    arguments = cloned(call.arguments)
    floats = [tensor for tensor in tensors_in(arguments) if tensor.is_floating_point()]
    leaves: dict[str, Tensor] = {
        f"input {index}": tensor for index, tensor in enumerate(floats) if index == 0 or not is_mask(tensor)
    }
    leaves |= {f"`{name}`": parameter for name, parameter in module.named_parameters()}
    leaves = {name: leaf.requires_grad_() for name, leaf in leaves.items() if leaf.is_floating_point()}

    def run() -> Any:
        with InFloat64():
            return Call(map_tensors(torch.clone, arguments), call.positional).run(module)

    return outcome_of(run, leaves)


def _outcome_if_it_runs(old: nn.Module, call: Call) -> Outcome | None:
    """A layer may refuse a batch size."""
    try:
        return _outcome(old, call)
    except Exception:
        return None


def _new_outcome(new: nn.Module, call: Call, where: str) -> Outcome:
    try:
        return _outcome(new, call)
    except Exception as error:
        raise AssertionError(f"new raises {type(error).__name__} {where}: {error}") from error
