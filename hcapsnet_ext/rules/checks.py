"""What the rules share in checking their arguments and choosing a backend."""

from torch import Tensor

from hcapsnet_ext.runtime.backend import runs_natively, unsupported_size
from hcapsnet_ext.runtime.checks import check_operand


def check_shape(name: str, tensor: Tensor, axes: str, shape: tuple[int, ...], u: Tensor) -> None:
    """A tensor that goes with u, and has exactly this shape."""
    check_operand(name, tensor, "u", u)
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape [{axes}] = {list(shape)}, got {list(tensor.shape)}")


def runs_on_blocks(u: Tensor, weight: Tensor | None, backend: str) -> bool:
    """Decided once for a rule, so that the reference makes its votes once."""
    if weight is None:
        return runs_natively(u, backend)
    return runs_natively(u, backend, unsupported_size(*weight.shape))
