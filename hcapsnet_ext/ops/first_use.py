"""The cases of the first-use check. A test shows that they launch every CUDA kernel."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hcapsnet_ext import reference
from hcapsnet_ext.ops import softmax, squash
from hcapsnet_ext.ops.dynamic import call as dynamic_call
from hcapsnet_ext.ops.dynamic import operator as dynamic
from hcapsnet_ext.ops.em import call as em_call
from hcapsnet_ext.ops.em import operator as em
from hcapsnet_ext.ops.votes import operator as votes
from hcapsnet_ext.runtime import self_check
from hcapsnet_ext.runtime.self_check import Case

FULL = (torch.float32, torch.float64)
# The dtypes of u and of the weight. Autocast gives half-precision capsules and float32 weights.
MIXES = (
    *((dtype, dtype) for dtype in (*FULL, torch.float16)),
    (torch.bfloat16, torch.float32),
)


def _samples(*shapes: tuple[int, ...]) -> list[Tensor]:
    """Seeded float64 tensors on the CPU, with vectors of about unit length that bfloat16 holds exactly."""
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(shape, generator=generator, dtype=torch.float32) for shape in shapes]
    return [(tensor / tensor.shape[-1] ** 0.5).bfloat16().double() for tensor in drawn]


def _with_gradients(function: Callable[..., Any], inputs: int) -> Callable[..., Sequence[Tensor]]:
    def run(*tensors: Tensor) -> list[Tensor]:
        leaves = [tensor.clone().requires_grad_() for tensor in tensors[:inputs]]
        results = function(*leaves)
        results = results if isinstance(results, tuple) else (results,)
        return [
            *(result.detach() for result in results),
            *torch.autograd.grad(results, leaves, tensors[inputs:]),
        ]

    return run


def _route(iterations: int, *tensors: Any) -> list[Tensor]:
    *inputs, grad_v = tensors
    u, (weight, bias, logits) = inputs[0], [*inputs[1:], None, None, None][:3]
    given = dynamic_call.Tensors(u, weight, bias, logits, None, None)
    options = dynamic_call.Options(
        iterations, "outputs", False, False, False, "squash", 1.0, 1e-7, False, False
    )
    kept = dynamic_call.Pass(u.dtype, keep_state=True, every_iteration=True)
    v, _, state = dynamic.forward.run(given, options, kept)
    wants = dynamic_call.Wants(*[tensor is not None for tensor in (u, weight, bias, logits)])
    gradients = dynamic.backward.run(
        dynamic_call.BackwardTensors(*given, state, grad_v, None), options, kept, wants
    )
    return [v, *gradients[: len(inputs)]]


def _route_on_reference(iterations: int, u: Tensor, *others: Tensor) -> Tensor:
    named: dict[str, Any] = dict(zip(("weight", "bias", "logits"), others, strict=False))
    return (reference.dynamic_routing if others else reference.route_votes)(u, iterations=iterations, **named)


def _routing_case(
    name: str, iterations: int, shapes: list[tuple[int, ...]], dtypes: list[torch.dtype]
) -> Case:
    on_reference = _with_gradients(partial(_route_on_reference, iterations), len(shapes) - 1)
    return Case(name, _samples(*shapes), dtypes, partial(_route, iterations), on_reference)


def _dynamic_routing() -> Iterator[Case]:
    # There are kernels for few and many outputs, for D up to 8 and beyond, for E beyond 16, and for 2, 3 and
    # more iterations.
    for batch, in_dim, outputs, out_dim, iterations in (
        (33, 8, 3, 16, 2),
        (5, 12, 3, 16, 3),
        (5, 8, 21, 16, 2),
        (5, 12, 17, 16, 2),
        (5, 8, 2, 20, 4),
        (5, 12, 2, 20, 2),
    ):
        shapes = [(batch, 3, in_dim), (3, outputs, out_dim, in_dim), (batch, outputs, out_dim)]
        for dtype, weights in MIXES:
            yield _routing_case(f"routing to {outputs} outputs", iterations, shapes, [dtype, weights, dtype])
    for dtype in FULL:
        for name, shapes in {
            "routing with initial logits": [(5, 3, 8), (3, 4, 6, 8), (4, 6), (5, 3, 4), (5, 4, 6)],
            "routing with shared weights": [(5, 3, 8), (1, 4, 6, 8), (5, 4, 6)],
            "routing of given votes": [(5, 3, 4, 6), (5, 4, 6)],
        }.items():
            yield _routing_case(name, 2, shapes, [dtype] * len(shapes))


def _em_route(options: em_call.Options, windows: em_call.Windows, *tensors: Tensor) -> list[Tensor]:
    given, kept = em_call.Tensors(*tensors[:5]), em_call.Pass(keep_state=True)
    v, act, state = em.forward.run(given, options, windows, kept)
    backward_tensors, wants = (
        em_call.BackwardTensors(*given, state, *tensors[5:]),
        em_call.Wants(" ".join(given._fields)),
    )
    return [v, act, *em.backward.run(backward_tensors, options, windows, kept, wants)]


def _em_on_reference(
    options: em_call.Options, windows: em_call.Windows, *tensors: Tensor
) -> tuple[Tensor, Tensor]:
    return em_call.Call(em_call.Tensors(*tensors), options, windows).by_reference()


def _em_routing() -> Iterator[Case]:
    options = em_call.Options(2, True, "gritzman", 0.01, 1e-3)
    sliding, whole = em_call.Windows(2, 2, 1, 1, False), em_call.Windows(0, 0, 1, 1, True)
    for name, side, windows, dtype in (
        ("EM routing of 4×4 poses", 4, sliding, torch.float32),
        ("EM routing to class capsules", 4, whole, torch.float32),
        *(("EM routing of other poses", 3, sliding, dtype) for dtype in FULL),
    ):
        matrices, outputs = (24, (2, 3, 2, 3)) if windows is sliding else (6, (2, 1, 1, 3))
        capsules, pose = (2, 4, 3, 6), side * side
        tensors = _samples(
            (*capsules, pose), capsules, (matrices, 3, side, side), (3,), (3,), (*outputs, pose), outputs
        )
        tensors[1].abs_()
        on_reference = _with_gradients(partial(_em_on_reference, options, windows), 5)
        yield Case(name, tensors, [dtype] * 7, partial(_em_route, options, windows), on_reference)


def _products(plane: Tensor, capsules: Tensor, u: Tensor, weight: Tensor) -> Sequence[Tensor]:
    options = votes.Options("plane capsules u weight", u.dtype)
    return votes.products.run(votes.Slots(plane, capsules, u, weight), options)[:4]


def _products_on_reference(*tensors: Tensor) -> Sequence[Tensor]:
    form = partial(torch.einsum, "bij,bje,bid,ijed->")
    return _with_gradients(form, 4)(*tensors, tensors[0].new_ones(()))[1:]


def _lengths(u: Tensor, weight: Tensor, grad: Tensor) -> Sequence[Tensor]:
    slots = votes.Slots(grad, None, u, weight, u, weight)
    lengths, _, by_u, by_weight, _, _ = votes.products.run(slots, votes.Options("plane u weight", u.dtype))
    return lengths, 2 * by_u, 2 * by_weight


def _softmax(logits: Tensor, grad: Tensor) -> Sequence[Tensor]:
    (coupling,) = softmax.forward.run(softmax.Tensors(logits), softmax.Options(-1, False))
    return coupling, *softmax.backward.run(
        softmax.BackwardTensors(coupling, grad), softmax.BackwardOptions(-1)
    )


def _squash(s: Tensor, grad_v: Tensor) -> Sequence[Tensor]:
    options = squash.Options("squash", 1.0, 1e-7, -1)
    return *squash.forward.run(squash.Tensors(s), options), *squash.backward.run(
        squash.BackwardTensors(s, grad_v), options
    )


def _blocks() -> Iterator[Case]:
    plane, capsules, u, weight = _samples((5, 9, 3), (5, 3, 16), (5, 9, 8), (9, 3, 16, 8))
    for dtype, weights in MIXES:
        dtypes = [dtype, dtype, dtype, weights]
        yield Case(
            "the votes' products", [plane, capsules, u, weight], dtypes, _products, _products_on_reference
        )
    for dtype in FULL:
        for name, tensors, on_kernels, definition in (
            ("squared_vote_lengths", [u, weight, plane], _lengths, reference.squared_vote_lengths),
            ("softmax_coupling", [plane, u[..., :3]], _softmax, reference.softmax_coupling),
            ("squash", [u, u.flip(0)], _squash, reference.squash),
        ):
            yield Case(
                name,
                tensors,
                [dtype] * len(tensors),
                on_kernels,
                _with_gradients(definition, len(tensors) - 1),
            )


self_check.families += [_dynamic_routing, _em_routing, _blocks]
