"""Chooses between the kernels and the reference, and says so whenever it is not the kernels."""

import sys
import warnings

import torch
from torch import Tensor

from hcapsnet_ext.runtime import binary, devices, torch_private
from hcapsnet_ext.runtime.checks import BACKENDS, check_choice
from hcapsnet_ext.runtime.precision import device_type_of
from hcapsnet_ext.runtime.torch_private import run_while_tracing
from hcapsnet_ext.runtime.tracing import is_exporting, is_exporting_to_onnx

MAX_CAPSULE_DIM, MAX_CAPSULES, MAX_PAIRS = (
    getattr(binary.core, name, sys.maxsize) for name in ("MAX_CAPSULE_DIM", "MAX_CAPSULES", "MAX_PAIRS")
)
_already_said: set[str] = set()


class SlowPathWarning(UserWarning):
    """Warns that plain PyTorch runs where the kernels would be expected, once for each reason.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", SlowPathWarning)
        ...     v = squash(torch.ones(3), backend="reference")  # asked for, so there is no warning
    """


@run_while_tracing
def warn_once(message: str) -> None:
    if message not in _already_said:
        _already_said.add(message)
        warnings.warn(f"hcapsnet: {message}", SlowPathWarning, stacklevel=2)


@run_while_tracing
def unsupported_device(device_type: str, index: int | None) -> str:
    """Why calls on a device cannot use the kernels; empty if they can."""
    return devices.unsupported_reason(device_type, index) or torch_private.failure


def unsupported_size(inputs: int, outputs: int, in_dim: int, out_dim: int) -> str:
    """Why the kernels cannot take these sizes; empty if they can."""
    if in_dim > MAX_CAPSULE_DIM or out_dim > MAX_CAPSULE_DIM:
        return f"the kernels take capsule dimensions D and E up to {MAX_CAPSULE_DIM}"
    too_many = (inputs > MAX_CAPSULES) | (outputs > MAX_CAPSULES) | (inputs * outputs > MAX_PAIRS)
    if is_exporting():
        # A test would narrow the range of a dynamic I. The operator makes it when the program runs.
        too_many = torch.fx.experimental.symbolic_shapes.statically_known_true(too_many)
    if too_many:
        return f"the kernels take up to {MAX_CAPSULES} capsules I or J, and up to {MAX_PAIRS} pairs I·J"
    return ""


def check_sizes(inputs: int, outputs: int, in_dim: int, out_dim: int) -> None:
    """Before a launch, when it is too late for the reference."""
    if min(inputs, outputs, in_dim, out_dim) < 1:
        raise ValueError("I, J, D and E must all be at least 1")
    if reason := unsupported_size(inputs, outputs, in_dim, out_dim):
        raise ValueError(reason)


def require_device(tensor: Tensor) -> None:
    """For an exported program, which calls the operators without choosing a backend."""
    if reason := devices.unsupported_reason(device_type_of(tensor), tensor.get_device()):
        raise RuntimeError(f"the kernels cannot run: {reason}")


def _accept(reason: str, backend: str) -> bool:
    if not reason:
        return True
    if backend == "native":
        raise RuntimeError(f'backend="native" cannot run: {reason}')
    warn_once(f'using the slow reference, because {reason}. backend="reference" chooses it quietly')
    return False


def runs_natively(tensor: Tensor, backend: str, too_large: str = "") -> bool:
    """Decide for one call. An ONNX file is meant to run without this package, so it gets the reference."""
    check_choice("backend", backend, BACKENDS)
    if backend == "reference" or is_exporting_to_onnx():
        return False
    reason = unsupported_device(device_type_of(tensor), tensor.get_device())
    if not reason and torch_private.in_forward_mode():
        reason = "the kernels have no forward-mode derivatives"
    return _accept(reason or too_large, backend)


def routing_path(device: torch.device | str, backend: str = "auto") -> str:
    """Say which code runs the routings on a device.

    Args:
        device: A device, or its name.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).

    Returns:
        `"cuda"`, `"cpu"` or `"reference"`.

    Examples:
        >>> routing_path("cpu", backend="reference")
        'reference'
    """
    check_choice("backend", backend, BACKENDS)
    device = torch.device(device)
    if backend == "reference" or not _accept(unsupported_device(device.type, device.index), backend):
        return "reference"
    return "cuda" if device.type == "cuda" else "cpu"
