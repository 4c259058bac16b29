"""CapsNet's architecture options, and the sizes and recipes of three papers."""

from dataclasses import dataclass
from typing import Literal

from hcapsnet.data import ImageShape
from hcapsnet.models.base import Preset
from hcapsnet.recipe import Recipe
from hcapsnet.settings import Settings


@dataclass(frozen=True)
class CapsNetArchitecture(Settings):
    """The defaults are Sabour, Frosst and Hinton's network. docs/models.md describes each field."""

    width: float = 1.0
    max_side: int = 32
    convolutions: int = 1
    capsule_types: int = 32
    primary_stride: int = 2
    primary_relu: bool = False

    iterations: int = 3
    init_std: float | None = None  # None: 0.01, or fitted to each layer's sizes if `rescale` is on
    activation: Literal["squash", "exponential"] = "squash"
    leaky: bool = False
    none_of_the_above: bool = False
    ensemble: int = 1

    stacked_layers: int = 0
    stacked_capsules: int = 32
    rescale: bool | None = None  # None: on if there are stacked layers

    decoder_units: tuple[int, ...] = (512, 1024)
    reconstruction_weight: float = 0.0005
    reconstruction_error: Literal["mean", "sum"] = "sum"
    margin_weight: float = 1.0

    def __post_init__(self) -> None:
        self.require_at_least(1, "max_side", "convolutions", "capsule_types", "primary_stride", "iterations")
        self.require_at_least(1, "ensemble", "stacked_capsules")
        self.require_at_least(0, "init_std", "stacked_layers", "reconstruction_weight", "margin_weight")
        self.require("width", self.width > 0, "above 0")
        self.require("decoder_units", all(units > 0 for units in self.decoder_units), "positive numbers")


def sabour(image_shape: ImageShape, train_images: int) -> Preset:
    two_pixels = min(0.1, 2 / max(image_shape[1:]))
    return Preset(Recipe(epochs=50, batch_size=128, mixup=0.0, shift=two_pixels), CapsNetArchitecture())


def noor(image_shape: ImageShape, train_images: int) -> Preset:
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


def xi(image_shape: ImageShape, train_images: int) -> Preset:
    """The baseline of Xi, Bing and Jin, whose variants are settings."""
    return Preset(Recipe(epochs=25, batch_size=128, mixup=0.0, shift=0.0), CapsNetArchitecture())
