"""Time the calls whose speed the main shapes do not show, each beside a call that it should match."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from blocks import FUSED, fused_and_blocks
from harness import command
from harness.case import OURS, Case, Form, Inputs
from routing_benchmark.shapes import Shape, make_inputs
from routings import REFERENCE, library, routing_case

EMPTY = "empty Function"


class EmptyFunction(torch.autograd.Function):
    """The least that any operator written in Python costs: it saves its inputs, and allocates its results."""

    @staticmethod
    def forward(context: Any, u: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(u, weight)
        return u.new_empty(u.shape[0], *weight.shape[1:3])

    @staticmethod
    def backward(context: Any, grad_v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        u, weight = context.saved_tensors
        return torch.empty_like(u), torch.empty_like(weight)


def pair_inputs(shape: Shape, as_coupling: bool, device: torch.device) -> Inputs:
    """With a random number for each pair of capsules: the couplings, or else the gradient of the result."""
    inputs = make_inputs(replace(shape, options=(*shape.options, "logits")), device)
    pairs = inputs.constants["logits"]
    if as_coupling:
        return inputs._replace(constants={"c": pairs.softmax(-1)})
    return inputs._replace(constants={}, upstream=(pairs,))


def block_case(block: str, shape: Shape, beside: str) -> Case:
    """`vote_transform` or `squared_vote_lengths` alone."""
    forms: dict[str, Form] = {
        OURS: partial(library, block),
        REFERENCE: partial(library, block, backend=REFERENCE),
    }
    return replace(
        routing_case("dynamic", replace(shape, name=block)),
        make_inputs=partial(pair_inputs, shape, block == "vote_transform"),
        forms=forms,
        definition=forms[REFERENCE],
        beside=beside,
    )


def routing(name: str, shape: Shape, beside: str = "", kind: str = "dynamic", **options: Any) -> Case:
    return replace(routing_case(kind, replace(shape, name=name), **options), beside=beside)


TINY = Shape("", "tiny call", 2, 4, 4, 2, 4, 3)
MEAN = Shape("", "batch_mean", 32, 1152, 8, 10, 16, 3)
KMEANS = Shape("", "k-means", 64, 1152, 8, 10, 16, 3)
VECTORS = Shape("", "EM routing of vectors", 16, 64, 64, 16, 64, 3)
SHARED = [
    Shape("", "weights shared by the inputs, D = 8", 32, 1152, 8, 10, 16, 3, ("per-output",)),
    Shape("", "weights shared by the inputs, D = 100", 32, 200, 100, 10, 16, 3, ("per-output",)),
]
CASES: dict[str, command.Races] = {
    "tiny-call": [
        [
            replace(routing(EMPTY, TINY), forms={OURS: EmptyFunction.apply}, definition=None),
            routing(FUSED, TINY, EMPTY),
            block_case("vote_transform", TINY, EMPTY),
        ]
    ],
    "batch-mean": [
        [
            routing("batch_mean", MEAN, batch_mean=True),
            routing("with a mask", replace(MEAN, options=("mask",)), "batch_mean", batch_mean=True),
            routing("returning the couplings", MEAN, "batch_mean", batch_mean=True, return_coupling=True),
            routing("one sample", replace(MEAN, batch=1)),
            routing("batch_mean of one sample", replace(MEAN, batch=1), "one sample", batch_mean=True),
        ]
    ],
    "em-vectors": [[routing("matrix_pose=False", VECTORS, kind="em", matrix_pose=False)]],
    "shared-weights": [
        [*fused_and_blocks(shape), block_case("squared_vote_lengths", shape, FUSED)] for shape in SHARED
    ],
    "kmeans": [
        [routing("dynamic", KMEANS), routing("k-means", KMEANS, "dynamic", "kmeans", similarity="dot")]
    ],
}


def main(argv: list[str] | None = None) -> int:
    parser = command.make_parser("special_cases", __doc__, ["einsum", REFERENCE])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    parser.set_defaults(cpu_budget=0.3)
    return command.run(parser, argv, lambda chosen: [race for name in chosen.cases for race in CASES[name]])


if __name__ == "__main__":
    raise SystemExit(main())
