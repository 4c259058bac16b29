"""EM routing's public functions: check the arguments, then run the kernels or the reference."""

import math

from torch import Tensor

from hcapsnet_ext import reference
from hcapsnet_ext.ops.em import operator
from hcapsnet_ext.ops.em.call import Call, Options, Tensors, Windows
from hcapsnet_ext.ops.em.checks import check_dense, check_map, checked_options, checked_pair
from hcapsnet_ext.runtime.backend import runs_natively, unsupported_size
from hcapsnet_ext.runtime.checks import check_flag
from hcapsnet_ext.runtime.precision import result_dtype, widen
from hcapsnet_ext.runtime.tracing import fx_leaf


@fx_leaf
def em_routing(
    u: Tensor,
    a: Tensor,
    weight: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    iterations: int = 3,
    *,
    matrix_pose: bool = True,
    variant: str = "gritzman",
    inverse_temperature: float = 0.01,
    variance_floor: float | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Route poses by fitting a mixture of Gaussians to their votes (Hinton, Sabour and Frosst, 2018).

    Args:
        u: Input poses, `[..., I, D]`.
        a: The inputs' activations, `[..., I]`. They must not be negative, and an input with zero has no vote.
        weight: Vote matrices, `[I or 1, J, P, P]`, or `[I or 1, J, E, D]` if `matrix_pose` is False.
        beta_u: `[J]`, the learned cost of each vote that an output explains.
        beta_a: `[J]`, the learned cost of an output's being inactive.
        iterations: How many times the outputs are computed.
        matrix_pose: Read each input as a row-major P×P matrix, which a P×P weight multiplies from the right.
            Then D = E = P².
        variant: `"gritzman"`, `"hahn"` or `"yang"`, the published implementation to follow.
        inverse_temperature: Scales the logits of the output activations.
        variance_floor: Added to each variance, and at least 1e-12. The default is the variant's own.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).

    Returns:
        The output poses `[..., J, E]` and their activations `[..., J]`.

    Examples:
        >>> u, a, beta = torch.randn(2, 32, 16), torch.rand(2, 32), torch.zeros(10)
        >>> v, act = em_routing(u, a, torch.randn(32, 10, 4, 4), beta, beta)
        >>> v.shape, act.shape
        (torch.Size([2, 10, 16]), torch.Size([2, 10]))
    """
    options = checked_options(iterations, matrix_pose, variant, inverse_temperature, variance_floor)
    check_dense(Tensors(u, a, weight, beta_u, beta_a), matrix_pose)
    *batch, inputs, in_dim = u.shape
    if not _runs_natively(u, weight, inputs, backend):
        return reference.em_routing(u, a, weight, beta_u, beta_a, **_keywords(options))
    one_position = (math.prod(batch), 1, 1, inputs)
    tensors = Tensors(u.reshape(*one_position, in_dim), a.reshape(one_position), weight, beta_u, beta_a)
    v, act = _route(tensors, options, Windows(1, 1, 1, 1, False), inputs)
    return v.view(*batch, *v.shape[3:]), act.view(*batch, act.shape[3])


@fx_leaf
def conv_em_routing(
    u: Tensor,
    a: Tensor,
    weight: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    iterations: int = 3,
    *,
    kernel_size: int | tuple[int, int],
    stride: int | tuple[int, int] = 1,
    matrix_pose: bool = True,
    variant: str = "gritzman",
    inverse_temperature: float = 0.01,
    variance_floor: float | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Run `em_routing` on each window of a map, without copying the windows.

    A window has I inputs, ordered by row, column and type. In the variant `"gritzman"`, the windows that hold
    an input compete for it.

    Args:
        u: A map of poses of T types, `[B, H, W, T, D]`.
        a: Their activations, `[B, H, W, T]`. They must not be negative, and an input with zero has no vote.
        weight: Vote matrices, `[I or 1, J, P, P]`, or `[I or 1, J, E, D]` if `matrix_pose` is False.
        beta_u: `[J]`, the learned cost of each vote that an output explains.
        beta_a: `[J]`, the learned cost of an output's being inactive.
        iterations: How many times the outputs are computed.
        kernel_size: The window's rows and columns, or one integer for both.
        stride: The step between windows.
        matrix_pose: Read each input as a row-major P×P matrix, which a P×P weight multiplies from the right.
            Then D = E = P².
        variant: `"gritzman"`, `"hahn"` or `"yang"`, the published implementation to follow.
        inverse_temperature: Scales the logits of the output activations.
        variance_floor: Added to each variance, and at least 1e-12. The default is the variant's own.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).

    Returns:
        The output poses `[B, H', W', J, E]` and their activations `[B, H', W', J]`.

    Examples:
        >>> u, a, beta = torch.randn(2, 5, 5, 4, 16), torch.rand(2, 5, 5, 4), torch.zeros(10)
        >>> v, act = conv_em_routing(u, a, torch.randn(3 * 3 * 4, 10, 4, 4), beta, beta, kernel_size=3)
        >>> v.shape, act.shape
        (torch.Size([2, 3, 3, 10, 16]), torch.Size([2, 3, 3, 10]))
    """
    options = checked_options(iterations, matrix_pose, variant, inverse_temperature, variance_floor)
    (rows, columns), stride = checked_pair("kernel_size", kernel_size), checked_pair("stride", stride)
    tensors, windows = Tensors(u, a, weight, beta_u, beta_a), Windows(rows, columns, *stride, False)
    check_map(tensors, matrix_pose, windows)
    inputs = rows * columns * u.shape[3]
    if not _runs_natively(u, weight, inputs, backend):
        return reference.conv_em_routing(
            *tensors, kernel_size=(rows, columns), stride=stride, **_keywords(options)
        )
    return _route(tensors, options, windows, inputs)


@fx_leaf
def class_em_routing(
    u: Tensor,
    a: Tensor,
    weight: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    iterations: int = 3,
    *,
    add_coordinates: bool = True,
    matrix_pose: bool = True,
    variant: str = "gritzman",
    inverse_temperature: float = 0.01,
    variance_floor: float | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Run `em_routing` on a whole map, whose positions share the vote matrices of each type.

    Args:
        u: A map of poses of T types, `[B, H, W, T, D]`.
        a: Their activations, `[B, H, W, T]`. They must not be negative, and an input with zero has no vote.
        weight: Vote matrices, `[T or 1, J, P, P]`, or `[T or 1, J, E, D]` if `matrix_pose` is False.
        beta_u: `[J]`, the learned cost of each vote that an output explains.
        beta_a: `[J]`, the learned cost of an output's being inactive.
        iterations: How many times the outputs are computed.
        add_coordinates: Add each vote's row and column, scaled to lie between 0 and 1, to two of its
            components.
        matrix_pose: Read each input as a row-major P×P matrix, which a P×P weight multiplies from the right.
            Then D = E = P².
        variant: `"gritzman"`, `"hahn"` or `"yang"`, the published implementation to follow.
        inverse_temperature: Scales the logits of the output activations.
        variance_floor: Added to each variance, and at least 1e-12. The default is the variant's own.
        backend: `"auto"`, `"native"` (raise if the kernels cannot run) or `"reference"` (plain PyTorch).

    Returns:
        The output poses `[B, J, E]` and their activations `[B, J]`.

    Examples:
        >>> u, a, beta = torch.randn(2, 5, 5, 4, 16), torch.rand(2, 5, 5, 4), torch.zeros(10)
        >>> v, act = class_em_routing(u, a, torch.randn(4, 10, 4, 4), beta, beta)
        >>> v.shape, act.shape
        (torch.Size([2, 10, 16]), torch.Size([2, 10]))
    """
    options = checked_options(iterations, matrix_pose, variant, inverse_temperature, variance_floor)
    check_flag("add_coordinates", add_coordinates)
    tensors, windows = Tensors(u, a, weight, beta_u, beta_a), Windows(0, 0, 1, 1, bool(add_coordinates))
    check_map(tensors, matrix_pose, windows)
    if not _runs_natively(u, weight, math.prod(u.shape[1:4]), backend):
        return reference.class_em_routing(*tensors, add_coordinates=add_coordinates, **_keywords(options))
    v, act = _route(tensors, options, windows, u.shape[3])
    return v[:, 0, 0], act[:, 0, 0]


def _keywords(options: Options) -> dict:
    return dict(zip(Options._fields, options, strict=True))


def _runs_natively(u: Tensor, weight: Tensor, inputs: int, backend: str) -> bool:
    return runs_natively(u, backend, unsupported_size(inputs, weight.shape[1], u.shape[-1], weight.shape[2]))


def _route(tensors: Tensors, options: Options, windows: Windows, matrices: int) -> tuple[Tensor, Tensor]:
    """The kernels take one dtype. Half tensors are widened first: they are far smaller than the votes."""
    u, a, weight, beta_u, beta_a = [widen(tensor) for tensor in tensors]
    if weight.shape[0] != matrices:
        weight = weight.expand(matrices, -1, -1, -1)
    v, act = operator.route(Call(Tensors(u, a, weight, beta_u, beta_a), options, windows))
    dtype = result_dtype(tensors.u)
    return (v, act) if v.dtype == dtype else (v.to(dtype), act.to(dtype))
