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
    """Route poses u [..., I, D] with activations a [..., I] to v [..., J, E] and activations [..., J].

    Args:
        a: not negative. A capsule with a = 0 has no vote.
        weight: [I or 1, J, P, P] for poses that are row-major P×P matrices, or [I or 1, J, E, D] without
            ``matrix_pose``.
        beta_u, beta_a: [J], the learned costs of an output's votes and of its being off.
        variant: "gritzman", "hahn" or "yang", whose published code to follow.
        inverse_temperature: of the activations' sigmoid.
        variance_floor: added to each variance. By default it is the variant's own, from 1e-12 to 1e-8.
        backend: "auto", "native" (raise rather than fall back) or "reference" (plain PyTorch).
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
    """Route each window of u [B, H, W, T, D] and a [B, H, W, T] to v [B, H', W', J, E] and [B, H', W', J].

    A window's inputs are ordered by row, column and type, and the weight has a matrix for each. In the
    variant "gritzman", the windows that hold a capsule compete for it. The rest is as in `em_routing`.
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
    """Route a whole map u [B, H, W, T, D] and a [B, H, W, T] to v [B, J, E] and activations [B, J].

    The weight has a matrix for each type, which all positions share. With ``add_coordinates``, two
    components of each vote gain its position, scaled to [0, 1). The rest is as in `em_routing`.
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
