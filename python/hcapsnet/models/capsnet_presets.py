"""CapsNet's architecture options, and the sizes and recipes of three papers."""

from dataclasses import dataclass
from typing import Literal

from hcapsnet.models.base import Preset, Shape
from hcapsnet.recipe import Recipe
from hcapsnet.settings import Count, CountOrZero, NonNegative, Positive, Settings


@dataclass(frozen=True)
class CapsNetArchitecture(Settings):
    """The defaults are Sabour, Frosst and Hinton's network. docs/models.md describes each field."""

    width: Positive = 1.0
    max_side: Count = 32
    convolutions: Count = 1
    capsule_types: Count = 32
    primary_stride: Count = 2
    primary_relu: bool = False

    iterations: Count = 3
    init_std: NonNegative | None = None  # None: 0.01, or fitted to each layer's sizes if `rescale` is on
    activation: Literal["squash", "exponential"] = "squash"
    leaky: bool = False
    none_of_the_above: bool = False
    ensemble: Count = 1

    stacked_layers: CountOrZero = 0
    stacked_capsules: Count = 32
    rescale: bool | None = None  # None: on if there are stacked layers

    decoder_units: tuple[Count, ...] = (512, 1024)
    reconstruction_weight: NonNegative = 0.0005
    reconstruction_error: Literal["mean", "sum"] = "sum"
    margin_weight: NonNegative = 1.0


def sabour(image_shape: Shape, train_images: int) -> Preset:
    two_pixels = min(0.1, 2 / max(image_shape[1:]))
    return Preset(Recipe(epochs=50, batch_size=128, mixup=0.0, shift=two_pixels), CapsNetArchitecture())


def noor(image_shape: Shape, train_images: int) -> Preset:
    """The flat baseline that H-CapsNet was compared with."""
    architecture = CapsNetArchitecture(
        max_side=64,
        capsule_types=64,
        primary_stride=3,
        primary_relu=True,
        iterations=2,
        init_std=0.1,
        reconstruction_error="mean",
        margin_weight=0.9995,
    )
    return Preset(Recipe(batch_size=8, decay_after=1, mixup=0.0, shift=0.0), architecture)


def xi(image_shape: Shape, train_images: int) -> Preset:
    """The baseline of Xi, Bing and Jin, whose variants are settings."""
    return Preset(Recipe(epochs=25, batch_size=128, mixup=0.0, shift=0.0), CapsNetArchitecture())


PRESETS = {"paper": sabour, "noor": noor, "xi": xi}
