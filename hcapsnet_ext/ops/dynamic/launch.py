"""Describes what the fused kernels write, and prepares their launches."""

from typing import Any

import torch
from torch import Tensor

from hcapsnet_ext.ops.dynamic.call import BackwardTensors, Call, Options, Pass, Tensors, Wants
from hcapsnet_ext.ops.dynamic.checks import check_call
from hcapsnet_ext.runtime import binary
from hcapsnet_ext.runtime.backend import check_sizes
from hcapsnet_ext.runtime.operators import Blank, Results, Run, allocate, zero_results
from hcapsnet_ext.runtime.precision import arithmetic

_COMPARED = ("v", "coupling", "grad_u", "grad_weight", "grad_bias", "grad_logits", "weight_right")
_LOGITS_STRIDES = ("logits_sample_stride", "logits_input_stride", "logits_output_stride")


def state_size(call: Call, every_iteration: bool) -> int:
    """Room for what any device keeps for the backward pass (csrc/dynamic/history.h).

    A formula, not a question to the kernels, because torch.compile needs it for symbolic sizes.
    """
    (batch,), inputs, in_dim, outputs, out_dim = call.sizes()
    u, _, _, logits, input_mask, output_mask = call.tensors
    iterations, padding = call.options.iterations, binary.require().STATE_PADDING

    def padded(name: str, size: int) -> int:
        return (size + padding[name] - 1) // padding[name] * padding[name]

    has_prior = logits is not None or input_mask is not None or output_mask is not None
    planes = max(1, iterations - (not has_prior)) if every_iteration else 1
    if call.options.mask_after_softmax and input_mask is not None:
        planes *= 2
    capsules = (2 * iterations - 1 if every_iteration else 1) * outputs * padded("out_dim", out_dim)
    direct = batch * (capsules + planes * outputs * padded("inputs", inputs))
    if call.form() != "dense":
        return direct + padding["gaps"]
    dense = padded("batch", batch) * (capsules + inputs * (planes * outputs + padded("in_dim", in_dim)))
    if u.is_cpu:  # which keeps the votes of a few samples (csrc/dynamic/cpu/few_samples.h)
        # A comparison would constrain symbolic sizes, and torch's own functions are slow on plain ones.
        smaller, larger = (min, max) if isinstance(dense, int) else (torch.sym_min, torch.sym_max)
        limits = binary.require().FEW_SAMPLES
        most = smaller(larger(limits["batch"], in_dim // limits["dims_each"]), in_dim - 1)
        is_few = smaller(1, most // larger(batch, 1))
        dense = larger(dense, is_few * (direct + batch * padded("inputs", inputs) * outputs * out_dim))
    return dense + padding["gaps"]


def describe_forward(tensors: Tensors, options: Options, kept: Pass) -> list[Blank | None]:
    """v, the coupling and the state."""
    call = Call(tensors, options, kept.dtype)
    check_call(call)
    (batch,), inputs, _, outputs, out_dim = call.sizes()
    return [
        Blank((batch, outputs, out_dim), kept.dtype),
        Blank((batch, inputs, outputs), kept.dtype) if options.return_coupling else None,
        Blank((state_size(call, kept.every_iteration) if kept.keep_state else 0,), arithmetic(kept.dtype)),
    ]


def prepare_forward(tensors: Tensors, options: Options, kept: Pass) -> Run:
    kernel = _kernel(Call(tensors, options, kept.dtype), kept)

    def run(tensors: Any, results: Results) -> None:
        (u, weight, bias, logits, input_mask, output_mask), (v, coupling, state) = tensors, results
        kernel(
            u=u, weight=weight, bias=bias, logits=logits, input_mask=input_mask, output_mask=output_mask,
            v=v, coupling=coupling, state=state if kept.keep_state else None,
        )  # fmt: skip

    return run if len(tensors.u) else zero_results


def describe_backward(
    tensors: BackwardTensors, options: Options, kept: Pass, wants: Wants
) -> list[Blank | None]:
    """The gradients of u, the weight, the bias and the logits."""
    check_call(
        Call(tensors.of_forward(), options, kept.dtype), tensors.state, tensors.grad_v, tensors.grad_coupling
    )
    return [
        Blank(tensor.shape, tensor.dtype) if tensor is not None and is_wanted else None
        for tensor, is_wanted in zip(tensors, wants, strict=False)
    ]


def prepare_backward(tensors: BackwardTensors, options: Options, kept: Pass, wants: Wants) -> Run:
    call = Call(tensors.of_forward(), options, kept.dtype)
    (batch,), _, _, outputs, out_dim = call.sizes()
    if batch == 0:
        return zero_results
    has_state = tensors.state.numel() > 0 if kept.keep_state is None else kept.keep_state
    if has_state and tensors.state.numel() != state_size(call, kept.every_iteration):
        raise ValueError("state must come from a forward pass with the same arguments")
    needs_every_iteration = call.needs_every_iteration(wants.names())
    repeats_forward = not has_state or (needs_every_iteration and not kept.every_iteration)
    kept = Pass(kept.dtype, True, needs_every_iteration if repeats_forward else kept.every_iteration)
    kernel = _kernel(call, kept)
    if repeats_forward:
        blanks, forward = (
            describe_forward(call.tensors, options, kept),
            prepare_forward(call.tensors, options, kept),
        )
    in_factors = wants.wants_weight and call.form() not in ("dense", "votes")
    factors = _factor_shapes(call) if in_factors and not binary.uses_cpu_kernels(tensors.u) else None

    def run(tensors: Any, results: Results) -> None:
        u, weight, bias, logits, input_mask, output_mask, state, grad_v, grad_coupling = tensors
        grad_u, grad_weight, grad_bias, grad_logits = results
        if repeats_forward:
            *_, state = repeated = allocate(blanks, u)
            forward(tensors[:6], repeated)
        elif state.data_ptr() % 64:  # moved by a saved-tensor hook
            state = state.clone()
        left, right = map(state.new_empty, factors) if factors else (None, None)
        bias_by_sample = None if grad_bias is None else state.new_empty((batch, outputs, out_dim))
        wide_logits = None if grad_logits is None else _widened(grad_logits, state)
        kernel(
            u=u, weight=weight, bias=bias, logits=logits, input_mask=input_mask, output_mask=output_mask,
            state=state, grad_v=grad_v, grad_coupling=grad_coupling,
            grad_u=grad_u, grad_weight=None if factors else grad_weight, weight_left=left, weight_right=right,
            grad_bias=bias_by_sample, grad_logits=wide_logits,
        )  # fmt: skip
        if left is not None and right is not None:
            wide_weight = _widened(grad_weight, state)
            torch.bmm(
                left.permute(1, 2, 0), right.transpose(0, 1), out=wide_weight[0]
            )  # out= escapes autocast
            if wide_weight is not grad_weight:
                grad_weight.copy_(wide_weight)
        if bias_by_sample is not None:
            grad_bias.copy_(bias_by_sample.sum(0))
        if wide_logits is not grad_logits:
            grad_logits.copy_(wide_logits)

    return run


def _factor_shapes(call: Call) -> list[tuple[int, int, int]]:
    """A GPU gives a shared weight's gradient as two factors, which torch multiplies."""
    (batch,), _, in_dim, outputs, out_dim = call.sizes()
    matrices = 1 if call.form() == "one_matrix" else outputs
    terms = 1 if call.options.detach else 2 * call.options.iterations - 1
    return [(batch * terms * (outputs // matrices), matrices, size) for size in (out_dim, in_dim)]


def _widened(gradient: Tensor, state: Tensor) -> Tensor:
    """Where to write a gradient in the type of the arithmetic: itself, if it has that type."""
    return gradient if gradient.dtype == state.dtype else state.new_empty(gradient.shape)


def _kernel(call: Call, kept: Pass) -> binary.Kernel:
    (batch,), inputs, in_dim, outputs, out_dim = call.sizes()
    check_sizes(inputs, outputs, in_dim, out_dim)
    options, logits = call.options, call.tensors.logits
    fields = {
        "form": binary.require().FORMS[call.form()],
        "batch": batch,
        "inputs": inputs,
        "outputs": outputs,
        "in_dim": in_dim,
        "out_dim": out_dim,
        "iterations": options.iterations,
        "activation": (
            binary.ACTIVATIONS[str(options.activation or "identity")],
            options.squash_k,
            options.eps,
        ),
        "over_inputs": options.softmax_over == "inputs",
        "mask_after_softmax": options.mask_after_softmax,
        "detach": options.detach,
        "leaky": options.leaky,
        "batch_mean": options.batch_mean,
        "accumulate": options.accumulate,
        "returns_coupling": options.return_coupling,
        "keeps_every_iteration": kept.keep_state and kept.every_iteration,
        "state_bytes": kept.keep_state
        * state_size(call, kept.every_iteration)
        * arithmetic(call.dtype).itemsize,
    }
    if logits is not None:  # by their strides, so that a broadcast is not copied
        fields.update(zip(_LOGITS_STRIDES, logits.stride(), strict=True))
    return binary.Kernel(
        "route", call.tensors.u, fields, strided=("logits",), compared=_COMPARED, precision=call.dtype
    )
