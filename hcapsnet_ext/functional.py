"""The public functions: check the arguments, then run the kernels or the reference."""

import math
from typing import Any

from torch import Tensor

from hcapsnet_ext import reference
from hcapsnet_ext.native import routing as native_routing
from hcapsnet_ext.native import squash as native_squash
from hcapsnet_ext.native.calls import Routing
from hcapsnet_ext.paths import runs_natively, size_obstacle
from hcapsnet_ext.precision import result_dtype
from hcapsnet_ext.validation import Sizes, check_options, check_routing, check_squash, check_votes


def dynamic_routing(
    u: Tensor,
    weight: Tensor,
    iterations: int = 3,
    *,
    bias: Tensor | None = None,
    logits: Tensor | None = None,
    input_mask: Tensor | None = None,
    mask_after_softmax: bool = False,
    output_mask: Tensor | None = None,
    softmax_over: str = "outputs",
    detach: bool = False,
    leaky: bool = False,
    activation: str | None = "squash",
    squash_k: float = 1.0,
    eps: float = 1e-7,
    return_coupling: bool = False,
    backend: str = "auto",
) -> Any:
    """Route input capsules u [..., I, D] through weight [I or 1, J or 1, E, D] to v [..., J, E].

    Args:
        iterations: how often v is computed.
        bias: [J, E], added to the weighted sum of votes in every iteration.
        logits: initial logits, broadcastable to [..., I, J]. They give J when the weight has none.
        input_mask: bool [..., I]. An input marked False has no effect, whatever it holds.
        mask_after_softmax: masked inputs take part in the softmax, and lose their coupling after it.
        output_mask: bool [..., J]. An output marked False is left out of the softmax, and is zero.
        softmax_over: "outputs" or "inputs", the axis along which couplings sum to 1.
        detach: cut the votes' gradient in every iteration but the last.
        leaky: add one zero logit to the softmax, as "none of the above".
        activation: "squash", "exponential", or None to return the last sum as it is.
        squash_k, eps: see `squash`.
        return_coupling: return (v, c), with the last iteration's couplings c [..., I, J].
        backend: "auto", "native" (raise rather than fall back) or "reference" (plain PyTorch).
    """
    sizes = check_routing(u, weight, bias, logits, input_mask, output_mask)
    call = Routing(
        u, weight, bias, logits, input_mask, output_mask,
        iterations, softmax_over, mask_after_softmax, detach, leaky, activation, squash_k, eps,
        return_coupling, result_dtype(u),
    )  # fmt: skip
    return _route(call, sizes, backend)


def route_votes(
    votes: Tensor,
    iterations: int = 3,
    *,
    bias: Tensor | None = None,
    logits: Tensor | None = None,
    input_mask: Tensor | None = None,
    mask_after_softmax: bool = False,
    output_mask: Tensor | None = None,
    softmax_over: str = "outputs",
    detach: bool = False,
    leaky: bool = False,
    activation: str | None = "squash",
    squash_k: float = 1.0,
    eps: float = 1e-7,
    return_coupling: bool = False,
    backend: str = "auto",
) -> Any:
    """Route precomputed votes [..., I, J, E] to v [..., J, E], with the options of `dynamic_routing`."""
    sizes = check_votes(votes, bias, logits, input_mask, output_mask)
    call = Routing(
        votes, None, bias, logits, input_mask, output_mask,
        iterations, softmax_over, mask_after_softmax, detach, leaky, activation, squash_k, eps,
        return_coupling, result_dtype(votes),
    )  # fmt: skip
    return _route(call, sizes, backend)


def squash(
    s: Tensor,
    dim: int = -1,
    *,
    activation: str = "squash",
    squash_k: float = 1.0,
    eps: float = 1e-7,
    backend: str = "auto",
) -> Tensor:
    """Shrink the vectors along ``dim`` to lengths below 1, keeping their directions and dtype.

    With q = |s|² and n = sqrt(q + eps), "squash" gives q / (squash_k + q) · s / n, and "exponential"
    gives (1 - exp(-n)) · s / n.
    """
    check_squash(s, dim, activation, squash_k, eps, backend)
    if not runs_natively(s, backend):
        return reference.squash(s, dim, activation=activation, squash_k=squash_k, eps=eps)
    if dim in (-1, s.dim() - 1):
        return native_squash.squash(s, activation, float(squash_k), float(eps))
    return native_squash.squash(s.movedim(dim, -1), activation, float(squash_k), float(eps)).movedim(-1, dim)


def _route(call: Routing, sizes: Sizes, backend: str) -> Any:
    check_options(
        call.iterations,
        call.mask_after_softmax,
        call.softmax_over,
        call.detach,
        call.leaky,
        call.activation,
        call.squash_k,
        call.eps,
        call.return_coupling,
        backend,
    )
    batch, inputs, in_dim, outputs, out_dim = sizes
    if not runs_natively(call.u, backend, size_obstacle(inputs, outputs, in_dim, out_dim)):
        return native_routing.run_reference(call)

    u, weight, bias, logits, input_mask, output_mask = call[:6]
    if weight is not None and weight.shape[0] != 1 and weight.shape[1] != outputs:
        weight = weight.expand(-1, outputs, -1, -1)
    v, coupling = native_routing.route(
        Routing(
            u if len(batch) == 1 else _flattened(u, batch, u.shape[len(batch) :]),
            weight,
            bias,
            None if logits is None else _flattened(logits, batch, (inputs, outputs)),
            None if input_mask is None else _flattened(input_mask, batch, (inputs,)),
            None if output_mask is None else _flattened(output_mask, batch, (outputs,)),
            # Options may be numpy scalars.
            int(call.iterations),
            call.softmax_over,
            bool(call.mask_after_softmax),
            bool(call.detach),
            bool(call.leaky),
            call.activation,
            float(call.squash_k),
            float(call.eps),
            bool(call.return_coupling),
            call.dtype,
        )
    )
    if len(batch) != 1:
        v = v.view(*batch, outputs, out_dim)
        coupling = coupling.view(*batch, inputs, outputs) if call.return_coupling else None
    return (v, coupling) if call.return_coupling else v


def _flattened(tensor: Tensor, batch: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
    """Broadcast to [*batch, *shape], with the batch axes as one."""
    # The number of axes comes first: comparing unrelated sizes would constrain a dynamic batch.
    if tensor.dim() != len(batch) + len(shape) or tensor.shape != (*batch, *shape):
        tensor = tensor.expand(*batch, *shape)
    return tensor if len(batch) == 1 else tensor.reshape(math.prod(batch), *shape)
