"""The problems that are timed, and their random inputs."""

import math
import random
import re
from dataclasses import astuple, dataclass, replace

import torch
from harness.case import Inputs
from torch import Tensor

from hcapsnet_ext import reference

OPTIONS = ("shared", "logits", "mask", "detach")


@dataclass(frozen=True)
class Shape:
    name: str
    group: str
    batch: int
    inputs: int
    in_dim: int
    outputs: int
    out_dim: int
    iterations: int
    # Of OPTIONS, where "shared" is one matrix for all inputs and outputs, or "per-output" for one each.
    options: tuple[str, ...] = ()

    @property
    def votes(self) -> int:
        return self.batch * self.inputs * self.outputs * self.out_dim

    @property
    def weight_shape(self) -> tuple[int, ...]:
        matrices = (1 if "per-output" in self.options else self.inputs, self.outputs)
        return (*((1, 1) if "shared" in self.options else matrices), self.out_dim, self.in_dim)

    def describe(self) -> str:
        """B, I, D, J, E, R and the options."""
        return ", ".join(map(str, [*astuple(self)[2:-1], *self.options]))


def _own_shape(text: str) -> Shape:
    if not re.fullmatch(rf"[1-9]\d*(,[1-9]\d*){{5}}(,({'|'.join(OPTIONS)}))*", text):
        raise ValueError(
            f"{text!r} is not a group, a shape's name, or six positive sizes B,I,D,J,E,R "
            f"followed by any of {', '.join(OPTIONS)}"
        )
    parts = text.split(",")
    batch, inputs, in_dim, outputs, out_dim, iterations = map(int, parts[:6])
    # Outputs that share one matrix differ only by their initial logits.
    options = tuple(
        option for option in OPTIONS if option in parts or (option == "logits" and "shared" in parts)
    )
    return Shape(text, "own", batch, inputs, in_dim, outputs, out_dim, iterations, options)


def _random_shapes(count: int) -> list[Shape]:
    """Seeded. Sizes are log-uniform, among those whose votes and weights each take at most 16 MB."""
    pick, shapes = random.Random(0), list[Shape]()
    while len(shapes) < count:
        sizes = [round(most ** pick.random()) for most in (1024, 2048, 128, 256, 128)]
        options = [option for option in OPTIONS if pick.random() < 0.2]
        shape = _own_shape(",".join([*map(str, sizes), str(1 + int(4 * pick.random())), *options]))
        if max(shape.votes, math.prod(shape.weight_shape)) <= 2**22:
            shapes.append(replace(shape, name=f"random-{len(shapes) + 1}", group="random"))
    return shapes


SHAPES = (
    Shape("fmnist-coarse", "plain", 32, 2304, 8, 2, 16, 2),
    Shape("fmnist-fine", "plain", 32, 2304, 8, 10, 16, 2),
    Shape("fmnist-fine-512", "plain", 512, 2304, 8, 10, 16, 2),
    Shape("cifar100-fine", "plain", 32, 256, 8, 100, 16, 2),
    Shape("marine-fine", "plain", 32, 1024, 8, 38, 16, 2),
    Shape("sabour", "plain", 128, 1152, 8, 10, 16, 3),
    Shape("wide", "plain", 128, 2048, 8, 100, 16, 3),
    Shape("recommender", "options", 1024, 50, 64, 4, 64, 3, OPTIONS),
    Shape("point-cloud", "options", 8, 1024, 16, 64, 64, 3, ("detach",)),
    Shape("convolutional", "options", 16384, 72, 8, 8, 16, 3),
    Shape("one-sample", "awkward", 1, 1152, 8, 10, 16, 3),
    Shape("one-sample-wide", "awkward", 1, 256, 8, 100, 16, 2),
    Shape("three-samples", "awkward", 3, 1152, 8, 10, 16, 3),
    Shape("three-long-capsules", "awkward", 3, 256, 32, 10, 32, 3),
    Shape("four-longer-capsules", "awkward", 4, 128, 64, 10, 64, 3),
    Shape("odd", "awkward", 33, 1001, 7, 11, 13, 3),
    Shape("odd-long-capsules", "awkward", 17, 129, 33, 5, 63, 3),
    Shape("one-output", "awkward", 32, 1152, 8, 1, 16, 3),
    Shape("many-outputs", "awkward", 8, 32, 8, 2000, 8, 3),
    Shape("few-inputs", "awkward", 4096, 3, 8, 4, 8, 3),
    Shape("one-iteration", "awkward", 32, 1152, 8, 10, 16, 1),
    Shape("tiny", "awkward", 2, 4, 4, 2, 4, 3),
    *_random_shapes(100),
)
GROUPS = tuple(dict.fromkeys(shape.group for shape in SHAPES))


def select_shapes(names: list[str], on_gpu: bool) -> list[Shape]:
    """Resolve groups, names, and own shapes such as "64,500,8,10,16,3" or "64,50,32,4,32,3,mask"."""
    chosen = []  # On a CPU a group leaves out "wide", which is too large.
    for name in names:
        if name in GROUPS:
            chosen += [s for s in SHAPES if s.group == name and (on_gpu or s.name != "wide")]
        else:
            chosen += [shape for shape in SHAPES if shape.name == name] or [_own_shape(name)]
    return list(dict.fromkeys(chosen))


def make_inputs(shape: Shape, device: torch.device) -> Inputs:
    """u, the weight, any logits and mask, and the gradient of v."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, device=device, generator=generator)

    lengths = torch.randint(1, shape.inputs + 1, (shape.batch, 1), device=device, generator=generator)
    u = reference.squash(normal(shape.batch, shape.inputs, shape.in_dim))
    weight, constants = normal(*shape.weight_shape).mul_(0.1), {}
    if "logits" in shape.options:
        constants["logits"] = normal(shape.batch, shape.inputs, shape.outputs)
    if "mask" in shape.options:
        constants["input_mask"] = torch.arange(shape.inputs, device=device) < lengths
    return Inputs((u,), (weight,), constants, (normal(shape.batch, shape.outputs, shape.out_dim),))
