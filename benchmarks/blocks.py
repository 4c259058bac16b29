"""Time routing rules written on the building blocks, beside the fused loop and plain PyTorch."""

import argparse
from dataclasses import replace
from functools import partial

import torch
from harness import command
from harness.case import OURS, TRAINING, Case, Form, Inputs
from routing_benchmark import baselines
from routing_benchmark.shapes import Shape, make_inputs, select_shapes
from routings import REFERENCE, routing_case
from torch import Tensor

from hcapsnet_ext import agreement, softmax_coupling, squash, vote_transform

FUSED = "fused"


def on_the_blocks(u: Tensor, weight: Tensor, iterations: int) -> Tensor:
    """Dynamic routing as docs/rules.md writes it."""
    logits = u.new_zeros(*u.shape[:-1], weight.shape[1])
    for _ in range(iterations - 1):
        v = squash(vote_transform(u, weight, softmax_coupling(logits)))
        logits = logits + agreement(u, weight, v)
    return squash(vote_transform(u, weight, softmax_coupling(logits)))


def gradient_penalty(route: Form, u: Tensor, weight: Tensor, grad_v: Tensor) -> Tensor:
    """The squared length of each sample's gradient."""
    with torch.enable_grad():
        (grad_u,) = torch.autograd.grad(route(u, weight), u, grad_v, create_graph=True)
    return grad_u.square().sum((1, 2))


def penalty_inputs(shape: Shape, device: torch.device) -> Inputs:
    samples, parameters, _, (grad_v,) = make_inputs(shape, device)
    return Inputs(samples, parameters, {"grad_v": grad_v}, (grad_v.new_ones(shape.batch),))


def fused_and_blocks(shape: Shape) -> list[Case]:
    """Fused dynamic routing, and the same rule on the blocks beside eager einsum."""
    case = routing_case("dynamic", replace(shape, name=FUSED))
    forms = {OURS: on_the_blocks, "einsum": baselines.einsum}
    return [
        replace(case, forms={OURS: case.forms[OURS]}),
        replace(
            case,
            name="on the blocks",
            forms={name: partial(form, iterations=shape.iterations) for name, form in forms.items()},
            numbers_needed={"einsum": 6 * shape.votes},
            beside=FUSED,
        ),
    ]


def make_cases(shape: Shape) -> list[Case]:
    if shape.options:
        raise ValueError("these rules take shapes without options")
    shape = replace(shape, group=shape.name)
    mean = routing_case("dynamic", replace(shape, name="batch_mean"), batch_mean=True)
    plain = routing_case("dynamic", replace(shape, name="gradient penalty"))
    penalties: dict[str, Form] = {name: partial(gradient_penalty, form) for name, form in plain.forms.items()}
    return [
        *fused_and_blocks(shape),
        replace(mean, forms={OURS: mean.forms[OURS]}, beside=FUSED),
        replace(
            plain,
            make_inputs=partial(penalty_inputs, shape),
            forms=penalties,
            definition=penalties[REFERENCE],
        ),
    ]


def make_races(arguments: argparse.Namespace) -> command.Races:
    return [make_cases(shape) for shape in select_shapes(arguments.shapes, arguments.device.type == "cuda")]


def main(argv: list[str] | None = None) -> int:
    parser = command.make_parser("blocks", __doc__, ["einsum", REFERENCE])
    parser.add_argument(
        "--shapes", nargs="+", default=["fmnist-fine", "sabour"], help="names, or B,I,D,J,E,R"
    )
    parser.set_defaults(passes=[TRAINING])
    return command.run(parser, argv, make_races)


if __name__ == "__main__":
    raise SystemExit(main())
