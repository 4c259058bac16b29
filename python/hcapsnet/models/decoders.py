"""Decoders that draw an image from class capsules."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hcapsnet.models.base import Shape
from hcapsnet.models.convolutions import halvings, keras_initialise, scale_width
from hcapsnet.models.hcapsnet_presets import Architecture

_PIXEL_RANGE = 3.0  # standardised pixels lie within about this of zero


class DenseDecoder(nn.Module):
    """Dense layers with ReLU, then one sigmoid unit for each pixel and channel."""

    def __init__(self, features: int, hidden: Sequence[int], shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        layers: list[nn.Module] = []
        for units in hidden:
            layers += [nn.Linear(features, units), nn.ReLU(inplace=True)]
            features = units
        self.layers = keras_initialise(
            nn.Sequential(*layers, nn.Linear(features, math.prod(shape)), nn.Sigmoid())
        )

    def forward(self, features: Tensor) -> Tensor:
        channels, height, width = self.shape
        return self.layers(features).unflatten(1, (height, width, channels)).permute(0, 3, 1, 2)


class ConvolutionalDecoder(nn.Module):
    """A dense layer to a quarter-size feature map, then two transposed convolutions that each double it."""

    def __init__(self, features: int, filters: int, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        seed = (filters, math.ceil(shape[1] / 4), math.ceil(shape[2] / 4))
        self.layers = nn.Sequential(
            nn.Linear(features, math.prod(seed)),
            nn.ReLU(),
            nn.Unflatten(1, seed),
            nn.ConvTranspose2d(filters, filters, 4, stride=2, padding=1),
            nn.ReLU(),
            nn.ConvTranspose2d(filters, shape[0], 4, stride=2, padding=1),
            nn.Sigmoid(),
        )
        keras_initialise(self)

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features)[:, :, : self.shape[1], : self.shape[2]]


class FusedDecoder(nn.Module):
    """One decoder for each level, their images merged pixel by pixel into one standardised image."""

    def __init__(self, decoders: Sequence[nn.Module], channels: int, starts_as_average: bool) -> None:
        super().__init__()
        self.levels = nn.ModuleList(decoders)
        merge, scale = nn.Linear(len(decoders) * channels, 4), nn.Linear(4, channels)
        self.fuse = keras_initialise(nn.Sequential(merge, nn.ReLU(), scale))
        if starts_as_average:
            # From a random start all four ReLUs are dead in about one run of twenty, and stay so.
            with torch.no_grad():
                merge.weight[:channels] = torch.eye(channels).repeat(1, len(decoders)) / len(decoders)
                scale.weight.copy_(2 * _PIXEL_RANGE * torch.eye(channels, 4))
                scale.bias.fill_(-_PIXEL_RANGE)

    def forward(self, capsules: Sequence[Tensor], masks: Sequence[Tensor]) -> Tensor:
        images = [
            decoder((level * mask.unsqueeze(-1)).flatten(1)).permute(0, 2, 3, 1)
            for decoder, level, mask in zip(self.levels, capsules, masks, strict=True)
        ]
        return self.fuse(torch.cat(images, dim=-1)).permute(0, 3, 1, 2)


def fused_decoder(features: Sequence[int], image_shape: Shape, options: Architecture) -> FusedDecoder:
    """H-CapsNet's decoder, for levels of so many `features`. It draws at the size that `max_side` leaves."""
    (channels, height, width), factor = image_shape, 2 ** halvings(image_shape, options.max_side)
    shape = (channels, math.ceil(height / factor), math.ceil(width / factor))
    units = [math.ceil(count * options.width) for count in options.decoder_units]
    decoders = [
        DenseDecoder(count, units, shape)
        if options.decoder == "dense"
        else ConvolutionalDecoder(count, scale_width(32, options.width), shape)
        for count in features
    ]
    return FusedDecoder(decoders, channels, options.fusion_start == "average")


def reconstruction_errors(drawn: Tensor, images: Tensor, reduction: str) -> Tensor:
    """[B]: the "mean" or the "sum" of each picture's squared errors. Larger `images` are scaled down."""
    if drawn.shape != images.shape:
        images = nn.functional.adaptive_avg_pool2d(images, (drawn.shape[2], drawn.shape[3]))
    errors = (drawn.float() - images).square().flatten(1)
    return errors.sum(1) if reduction == "sum" else errors.mean(1)
