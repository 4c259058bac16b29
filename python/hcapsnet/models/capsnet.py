"""The flat CapsNet of Sabour, Frosst and Hinton, with the variants of Xi, Bing and Jin as options."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from hcapsnet.hierarchy import Hierarchy
from hcapsnet.models.base import Model, Output, Shape, Target
from hcapsnet.models.branches import CLASS_DIM, PRIMARY_DIM, capsule_lengths
from hcapsnet.models.capsnet_presets import PRESETS, CapsNetArchitecture
from hcapsnet.models.convolutions import halvings, keras_initialise, scale_width
from hcapsnet.models.decoders import DenseDecoder, reconstruction_errors
from hcapsnet.models.leaves import Leaves
from hcapsnet_ext import MarginLoss, PrimaryCapsules, RoutingCapsules
from hcapsnet_ext.layers import INPUT_LENGTH

_FILTERS = 256
_KERNEL = 9
_PLAIN_INIT_STD = 0.01


class Rescale(nn.Module):
    """Scale all capsules of an image by one factor, to the root-mean-square length that new weights expect.

    Squash squares a short vector's length. Without this, a stack's outputs and gradients start at zero.
    """

    def forward(self, capsules: Tensor) -> Tensor:
        mean_square = capsules.float().square().sum(-1, keepdim=True).mean(-2, keepdim=True)
        return capsules * (INPUT_LENGTH * (mean_square + 1e-12).rsqrt()).to(capsules.dtype)


class Member(nn.Module):
    """One network of an ensemble: convolutions, primary capsules, routed layers and a decoder."""

    def __init__(self, shape: Shape, outputs: int, options: CapsNetArchitecture, backend: str) -> None:
        super().__init__()
        self.convolutions, colours = nn.Sequential(), shape[0]
        for _ in range(halvings(shape, options.max_side)):
            shape = self._convolve(shape, scale_width(32, options.width), 3, stride=2)
        drawn = (colours, shape[1], shape[2])
        filters = scale_width(_FILTERS, options.width)
        shape = self._convolve(shape, filters, _KERNEL)
        for _ in range(options.convolutions - 1):
            shape = self._convolve(shape, filters, 3)
        channels = scale_width(options.capsule_types * PRIMARY_DIM, options.width)
        shape = self._convolve(shape, channels, _KERNEL, options.primary_stride, options.primary_relu)
        keras_initialise(self.convolutions)
        self.grid = shape[1:]
        self.primary = PrimaryCapsules(PRIMARY_DIM, activation=options.activation, backend=backend)

        rescale = options.stacked_layers > 0 if options.rescale is None else options.rescale
        init_std = _PLAIN_INIT_STD if options.init_std is None and not rescale else options.init_std
        self.rescale = Rescale() if rescale else nn.Identity()
        self.routed = nn.ModuleList()
        inputs, dim = math.prod(shape) // PRIMARY_DIM, PRIMARY_DIM
        for capsules in [options.stacked_capsules] * options.stacked_layers + [outputs]:
            layer = RoutingCapsules(
                inputs,
                dim,
                capsules,
                CLASS_DIM,
                options.iterations,
                leaky=options.leaky,
                activation=options.activation,
                init_std=init_std,
                backend=backend,
            )
            self.routed.append(layer)
            inputs, dim = capsules, CLASS_DIM

        units = [math.ceil(count * options.width) for count in options.decoder_units]
        self.decoder = (
            DenseDecoder(outputs * CLASS_DIM, units, drawn) if options.reconstruction_weight else None
        )

    def _convolve(self, shape: Shape, filters: int, kernel: int, stride: int = 1, relu: bool = True) -> Shape:
        """Append a convolution. The published 9×9 ones are unpadded, unless the map is too small for that."""
        padding = 0 if kernel == _KERNEL <= min(shape[1:]) else kernel // 2
        self.convolutions.append(nn.Conv2d(shape[0], filters, kernel, stride, padding))
        if relu:
            self.convolutions.append(nn.ReLU(inplace=True))
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side in shape[1:])
        return filters, height, width

    def forward(self, images: Tensor) -> Tensor:
        capsules = self.primary(self.convolutions(images))
        for layer in self.routed:
            capsules = layer(self.rescale(capsules))
        return capsules

    def coupling_map(self, images: Tensor) -> Tensor:
        """[B, outputs, h, w]. In a stack, each place's share is followed through all layers."""
        capsules, couplings = self.primary(self.convolutions(images)), []
        for layer in self.routed:
            capsules, coupling = layer(self.rescale(capsules), return_coupling=True)
            couplings.append(coupling)
        return reduce(torch.matmul, couplings).unflatten(1, (*self.grid, -1)).mean(3).permute(0, 3, 1, 2)

    def draw(self, capsules: Tensor, mask: Tensor) -> Tensor:
        assert self.decoder is not None
        return self.decoder((capsules * mask.unsqueeze(-1)).flatten(1))


class CapsNet(Model):
    """A capsule for each leaf of the hierarchy. A class above scores as its longest leaf.

    An ensemble scores with its mean lengths. Its capsules and pictures are those of its first member.
    """

    architecture_class = CapsNetArchitecture
    presets = PRESETS
    architecture: CapsNetArchitecture

    def __init__(
        self, hierarchy: Hierarchy, image_shape: Shape, architecture: CapsNetArchitecture, backend: str
    ) -> None:
        super().__init__(hierarchy, image_shape, architecture, backend)
        self.leaves = Leaves(hierarchy, len(hierarchy.sizes))
        outputs = len(self.leaves) + architecture.none_of_the_above
        members = [Member(image_shape, outputs, architecture, backend) for _ in range(architecture.ensemble)]
        self.members = cast(Sequence[Member], nn.ModuleList(members))
        self.margin_loss = MarginLoss(reduction="none")
        self.level_weights[:-1], self.level_weights[-1] = 0, architecture.margin_weight

    def forward(self, images: Tensor, targets: Sequence[Target] | None = None) -> Output:
        capsules = [member(images) for member in self.members]
        lengths = torch.stack([capsule_lengths(found) for found in capsules]).mean(0)
        scores = self.leaves.spread(lengths[:, : len(self.leaves)], "amax")
        return Output(scores, capsules[:1], {"members": capsules})

    def loss(self, output: Output, images: Tensor, targets: Sequence[Target]) -> Tensor:
        """The mean of the members' own losses. None-of-the-above is a class that is never the answer."""
        options, target = self.architecture, self.leaves.target(targets)
        classes = functional.pad(target.classes, (0, int(options.none_of_the_above)))
        wanted, losses = self.to_unit_range(images), []
        for member, capsules in zip(self.members, output.extras["members"], strict=True):
            loss = options.margin_weight * self.margin_loss(capsule_lengths(capsules), classes)
            if options.reconstruction_weight:
                errors = reconstruction_errors(
                    member.draw(capsules, classes), wanted, options.reconstruction_error
                )
                loss = loss + options.reconstruction_weight * errors
            losses.append(target.mean(loss))
        return torch.stack(losses).mean()

    def reconstruct(self, capsules: Sequence[Tensor], masks: Sequence[Tensor]) -> Tensor | None:
        if not self.architecture.reconstruction_weight:
            return None
        # The mask is empty where the answer is a leaf above the finest level.
        longest = functional.one_hot(capsule_lengths(capsules[0]).argmax(1), capsules[0].shape[1])
        mask = torch.where(masks[0].bool().any(1, keepdim=True), masks[0], longest)
        drawn = self.members[0].draw(capsules[0], mask)
        return functional.interpolate(drawn, self.image_shape[1:], mode="bilinear")

    def coupling_maps(self, images: Tensor) -> list[Tensor]:
        return [self.members[0].coupling_map(images)]
