"""H-CapsNet's architecture options, and what its recipes set them to."""

from dataclasses import dataclass, field, replace
from typing import Literal

from hcapsnet.data import ImageShape
from hcapsnet.models.base import Preset
from hcapsnet.models.losses import LevelPrior
from hcapsnet.recipe import Recipe
from hcapsnet.settings import Settings

# The decoder's gradients are around 1e-10, so under the paper's 1e-7 it hardly moves in a short run.
_SMALL_ADAM_EPS = 1e-11


@dataclass(frozen=True)
class Architecture(Settings):
    """The defaults are the published CIFAR network. docs/recipes.md describes each field."""

    encoder: str = "C64 C64 P"
    branches: tuple[str, ...] = (
        "C128 C128 P",
        "C128 C128 P C256 C256 P",
        "C128 C128 P C256 C256 P C512 C512 P",
    )
    backbone: str | None = None
    backbone_rate: float = 0.01
    backbone_statistics: Literal["kept", "updated"] = field(default="kept", kw_only=True)
    backbone_stages: Literal[1, 2] = field(default=1, kw_only=True)
    width: float = 1.0
    max_side: int = 64
    pad_encoder: bool = True
    pad_branches: bool = True
    batch_norm_momentum: float = 0.01

    head: Literal["places", "pooled", "linear"] = field(default="places", kw_only=True)
    primary_capsules: Literal["reshape", "convolutional"] = "reshape"
    iterations: int = 2
    routing_bias: bool = field(default=False, kw_only=True)
    init_std: float | None = 0.1

    decoder: Literal["dense", "convolutional"] = "dense"
    decoder_units: tuple[int, ...] = (512, 1024)
    fusion_start: Literal["random", "average"] = "random"
    reconstruction_weight: float = 0.0005
    reconstruction_error: Literal["mean", "sum"] = "mean"

    loss: Literal["margin", "cross_entropy"] = field(default="margin", kw_only=True)
    odds: Literal["squashed", "unsquashed"] = field(default="squashed", kw_only=True)
    level_prior: LevelPrior = "coarse"
    level_weights: Literal["dynamic", "fixed"] = "dynamic"
    consistency_weight: float = 0.0

    overlap_levels: bool = False

    def __post_init__(self) -> None:
        self.require_at_least(1, "iterations", "max_side")
        self.require_at_least(0, "init_std", "consistency_weight", "backbone_rate")
        self.require_fraction("batch_norm_momentum", "reconstruction_weight")
        without_decoder = self.head != "linear" or not self.reconstruction_weight
        self.require("reconstruction_weight", without_decoder, "0 for a linear head, which has no capsules")
        self.require("width", self.width > 0, "above 0")
        self.require("decoder_units", all(units > 0 for units in self.decoder_units), "positive numbers")


def paper(image_shape: ImageShape, train_images: int) -> Preset:
    if image_shape[1:] != (28, 28):
        return Preset(Recipe(), Architecture())
    deep = "C128 C256 C512s3"
    fashion = Architecture(
        encoder="C32 C64", branches=("C512k7s3", deep, deep), pad_encoder=False, pad_branches=False
    )
    return Preset(Recipe(), fashion)


def quick(image_shape: ImageShape, train_images: int) -> Preset:
    """A narrow network for a first try on a CPU."""
    recipe = Recipe(
        epochs=_epochs_for(120_000, train_images, at_most=30),
        batch_size=_batch_size_for(train_images, at_most=64),
        learning_rate=3e-3,
        adam_eps=_SMALL_ADAM_EPS,
        schedule="linear",
        mixup=0.0,
        shift=0.0,
    )
    architecture = Architecture(
        encoder="C24 P C48 P C64",
        branches=("C32s2", "C64s2", "C64s2"),
        max_side=32,
        batch_norm_momentum=0.1,
        init_std=0.02,
        decoder_units=(64, 128),
        fusion_start="average",
        level_prior="fine",
    )
    return Preset(recipe, architecture)


def efficient(image_shape: ImageShape, train_images: int) -> Preset:
    """The most accuracy that we found for tens of minutes on a CPU."""
    is_photo, is_grey = max(image_shape[1:]) > 32, image_shape[0] == 1
    recipe = Recipe(
        epochs=_epochs_for(840_000 if is_grey else 900_000, train_images, at_most=80),
        batch_size=_batch_size_for(train_images, at_most=128),
        keep_best=True,
        optimizer="muon",
        learning_rate=0.01,
        schedule="linear",
        warmup=0.05,
        mixup=0.0,
        shift=0.0 if is_photo else 0.05 if is_grey else 0.1,
        crop=0.35 if is_photo else 1.0,
        flip=True,
        precision="fastest",
    )
    architecture = Architecture(
        encoder="C16 C48p C48 C96p C96 C192p C192" if is_grey else "C24 C64p C64 C128p C128 C320p C320",
        branches=(),
        max_side=32,
        batch_norm_momentum=0.1,
        head="pooled",
        init_std=0.1,
        reconstruction_weight=0.0,
        loss="cross_entropy",
        level_prior="fine",
        level_weights="fixed",
    )
    return Preset(recipe, architecture)


def fast(image_shape: ImageShape, train_images: int) -> Preset:
    """`efficient`, wider and longer, for a GPU."""
    recipe, architecture = efficient(image_shape, train_images)
    epochs, batch_size = (
        _epochs_for(3_000_000, train_images, at_most=200),
        _batch_size_for(train_images, at_most=256),
    )
    return Preset(
        replace(recipe, epochs=epochs, batch_size=batch_size, erase=0.5), architecture.updated({"width": 2.0})
    )


def fine_tune(image_shape: ImageShape, train_images: int) -> Preset:
    """`efficient`'s head on a pretrained backbone, all of which goes on learning."""
    recipe, architecture = efficient(image_shape, train_images)
    recipe = replace(
        recipe,
        epochs=_epochs_for(32_000, train_images, at_most=30),
        batch_size=_batch_size_for(train_images, at_most=32),
        keep_tolerance=1.0,
        optimizer="adamw",
        weight_decay=0.05,
        warmup=0.15,
    )
    architecture = architecture.updated(
        {"backbone_rate": 0.2, "backbone_statistics": "updated", "routing_bias": True, "odds": "unsquashed"}
    )
    return Preset(recipe, architecture)


def _epochs_for(images_seen: int, train_images: int, at_most: int) -> int:
    """Small collections get more epochs, so that they too get enough steps."""
    return min(at_most, max(2, round(images_seen / train_images)))


def _batch_size_for(train_images: int, at_most: int) -> int:
    """A power of two that leaves at least 16 steps an epoch where it can."""
    return min(at_most, max(8, 2 ** (train_images.bit_length() - 5)))
