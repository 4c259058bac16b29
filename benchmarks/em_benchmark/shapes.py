"""Convolutional layers of 4×4 poses with 3×3 windows, and their inputs."""

from typing import NamedTuple

import torch
from harness.case import Inputs

KERNEL, SIDE = 3, 4


class Shape(NamedTuple):
    batch: int
    size: int  # of the square map
    types: int
    stride: int
    outputs: int
    iterations: int

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        windows = (self.size - KERNEL) // self.stride + 1
        return self.batch, windows, windows, self.outputs

    @property
    def votes(self) -> int:
        """The numbers in a votes tensor."""
        return torch.Size(self.output_shape).numel() * KERNEL**2 * self.types * SIDE * SIDE

    def describe(self) -> str:
        return "B={} H=W={} T={} stride={} J={} R={}".format(*self)


SHAPES = {
    "em-small": Shape(8, 16, 8, 2, 16, 2),
    "em-second": Shape(8, 7, 16, 1, 16, 3),
    "em-large": Shape(64, 16, 32, 2, 32, 3),
}


def parse_shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    sizes = [int(size) if size.isdecimal() else 0 for size in text.split(",")]
    if len(sizes) != len(Shape._fields) or min(sizes) < 1 or sizes[1] < KERNEL:
        raise ValueError(
            f"a shape is {', '.join(SHAPES)} or B,H,T,stride,J,R with H ≥ {KERNEL}, got {text!r}"
        )
    return Shape(*sizes)


def make_inputs(shape: Shape, device: torch.device) -> Inputs:
    """u and a, the weight and the betas, and the gradients of v and the activations."""
    generator = torch.Generator().manual_seed(0)

    def normal(*size: int) -> torch.Tensor:
        return torch.randn(size, generator=generator).to(device)

    capsules = (shape.batch, shape.size, shape.size, shape.types)
    samples = normal(*capsules, SIDE * SIDE), normal(*capsules).sigmoid()
    weight = normal(KERNEL**2 * shape.types, shape.outputs, SIDE, SIDE) / SIDE**0.5
    parameters = weight, normal(shape.outputs) / 4, normal(shape.outputs)
    upstream = normal(*shape.output_shape, SIDE * SIDE), normal(*shape.output_shape)
    return Inputs(samples, parameters, {}, upstream)
