"""Checks of dynamic routing's arguments: first as users give them, then as the operators get them."""

from typing import Any, cast

import torch
from torch import Tensor

from hcapsnet_ext.ops.dynamic.call import Call, Options, Rule, Tensors
from hcapsnet_ext.ops.votes.checks import Sizes, check_plane, check_votes, with_outputs_of
from hcapsnet_ext.runtime import binary, checks
from hcapsnet_ext.runtime.checks import ACTIVATIONS, SOFTMAX_AXES, check_choice, expect, kernel_dtypes
from hcapsnet_ext.runtime.precision import arithmetic

_FLAGS = tuple(name for name, kind in Rule.__annotations__.items() if kind is bool)


def check_tensors(tensors: Tensors) -> Sizes:
    """The tensors of `dynamic_routing`."""
    sizes = check_votes(tensors.u, cast(Tensor, tensors.weight))
    return _check_extras(tensors, with_outputs_of(tensors.logits, -1, sizes), "u")


def check_given_votes(tensors: Tensors) -> Sizes:
    """The tensors of `route_votes`."""
    checks.check_float("votes", tensors.u)
    shape = tuple(tensors.u.shape)
    if len(shape) < 3 or shape[-3] < 1 or shape[-2] < 1 or shape[-1] < 1:
        raise ValueError(f"votes must have shape [..., I, J, E] with I, J, E at least 1, got {list(shape)}")
    return _check_extras(tensors, Sizes(shape[:-3], shape[-3], shape[-1], shape[-2], shape[-1]), "votes")


def _check_extras(tensors: Tensors, sizes: Sizes, name: str) -> Sizes:
    u, _, bias, logits, input_mask, output_mask = tensors
    batch, inputs, _, outputs, out_dim = sizes
    if bias is not None:
        checks.check_operand("bias", bias, name, u)
        if bias.shape != (outputs, out_dim):
            raise ValueError(f"bias must have shape [{outputs}, {out_dim}], got {list(bias.shape)}")
    if logits is not None:
        check_plane("logits", logits, sizes, name, u)
    if input_mask is not None:
        checks.check_mask("input_mask", input_mask, (*batch, inputs), name, u)
    if output_mask is not None:
        checks.check_mask("output_mask", output_mask, (*batch, outputs), name, u)
    return sizes


def checked_options(options: Rule) -> Rule:
    """The options as plain Python values, since numpy's would break a compiled graph."""
    checks.check_iterations(options.iterations)
    check_choice("softmax_over", options.softmax_over, tuple(SOFTMAX_AXES))
    check_choice("similarity", options.similarity, ("dot", "cosine"))
    if not callable(options.activation):
        check_choice("activation", options.activation, (*ACTIVATIONS, None))
    checks.check_non_negative("squash_k", options.squash_k)
    checks.check_non_negative("eps", options.eps)
    plain: dict[str, Any] = dict(zip(Rule._fields, options, strict=True))
    if isinstance(options.detach, str):
        check_choice("detach", options.detach, (False, True, "agreement"))
    else:
        checks.check_flag("detach", options.detach)
        plain["detach"] = bool(options.detach)
    plain.update(iterations=int(options.iterations), squash_k=float(options.squash_k), eps=float(options.eps))
    for name in _FLAGS:
        checks.check_flag(name, plain[name])
        plain[name] = bool(plain[name])
    if options.coupling is not None:
        if not callable(options.coupling):
            raise TypeError(f"coupling must be a function of the logits or None, got {options.coupling!r}")
        if options.leaky or options.softmax_over != "outputs":
            raise ValueError(
                "coupling replaces the softmax, so it cannot be given with leaky or softmax_over"
            )
    return Rule(**plain)


def kernel_options(tensors: Tensors, rule: Rule) -> Options | None:
    """The fused kernels' options for the same results and gradients, if there are any."""
    if rule.coupling is not None or callable(rule.activation) or rule.similarity != "dot":
        return None
    # Only a bias or logits can tell a detached agreement from detached votes.
    if rule.detach == "agreement" and (tensors.bias is not None or tensors.logits is not None):
        return None
    return Options._make(getattr(rule, name) for name in Options._fields)._replace(detach=bool(rule.detach))


def fuses_batch_mean(tensors: Tensors, options: Options) -> bool:
    """The CPU kernels do, with a matrix for each pair, where all samples have the same couplings."""
    u, weight, _, logits, input_mask, output_mask = tensors
    is_dense = weight is not None and weight.shape[0] != 1
    has_prior = logits is not None or input_mask is not None or output_mask is not None
    return binary.uses_cpu_kernels(u) and is_dense and not has_prior and not options.return_coupling


def check_call(
    call: Call, state: Tensor | None = None, grad_v: Tensor | None = None, grad_coupling: Tensor | None = None
) -> None:
    """Only what the kernels need to stay inside their tensors."""
    u, weight, bias, logits, input_mask, output_mask = call.tensors
    if u.dim() != (4 if weight is None else 3) or (weight is not None and weight.dim() != 4):
        raise ValueError("expected u [B, I, D] with a weight of four axes, or votes [B, I, J, E] without one")
    if logits is not None and logits.dim() != 3:
        raise ValueError(f"logits must have shape [B, I, J], got {list(logits.shape)}")
    (batch,), inputs, in_dim, outputs, out_dim = call.sizes()
    floats, device = kernel_dtypes(u.dtype), u.device
    if u.dtype not in floats or call.dtype not in floats:
        raise TypeError(f"u is {u.dtype}, which cannot be routed to {call.dtype}")
    if weight is not None:
        matrices = {"dense": (inputs, outputs), "output_matrices": (1, outputs), "one_matrix": (1, 1)}
        expect("weight", weight, (*matrices[call.form()], out_dim, in_dim), floats, device)
    if state is not None:
        expect("state", state, (state.numel(),), (arithmetic(u.dtype),), device)
    for name, tensor, shape, dtypes in (
        ("bias", bias, (outputs, out_dim), floats),
        ("logits", logits, (batch, inputs, outputs), floats),
        ("input_mask", input_mask, (batch, inputs), (torch.bool,)),
        ("output_mask", output_mask, (batch, outputs), (torch.bool,)),
        ("grad_v", grad_v, (batch, outputs, out_dim), floats),
        ("grad_coupling", grad_coupling, (batch, inputs, outputs), floats),
    ):
        if tensor is not None:
            expect(name, tensor, shape, dtypes, device)
    checks.check_iterations(call.options.iterations)
    check_choice("softmax_over", call.options.softmax_over, tuple(SOFTMAX_AXES))
    check_choice("activation", call.options.activation, (*ACTIVATIONS, None))
    if call.options.batch_mean and not fuses_batch_mean(call.tensors, call.options):
        raise ValueError(
            "the kernels take batch_mean only on a CPU, with a matrix for each pair and no planes"
        )
    if grad_coupling is not None and not call.options.return_coupling:
        raise ValueError("grad_coupling needs return_coupling")
