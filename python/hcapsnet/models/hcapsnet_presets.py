"""H-CapsNet's architecture options, and what its recipes set them to."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from hcapsnet.errors import UsageError
from hcapsnet.models.base import Defaults, Preset, Shape
from hcapsnet.models.pretrained import create_network, is_plain_convnet, outside_config, patch_size
from hcapsnet.recipe import Recipe
from hcapsnet.settings import Count, NonNegative, Positive, Settings, Share

ONE_STEP_ROUTINGS = ("attention", "self")

# The decoder's gradients are around 1e-10, so under the paper's 1e-7 it hardly moves in a short run.
_SMALL_ADAM_EPS = 1e-11
# Transformers and ConvNeXts forget their pretraining at the rate that suits a ResNet.
_GENTLE_FINE_TUNING = {"backbone_rate": 0.005, "backbone_statistics": "kept"}
_DINOV2_RATE = 0.001  # did better than the rate above on the validation photos of two datasets
# The most that a backbone sees by default on a CPU, where the time grows with the square of the side.
_CPU_SIDE, _CPU_PATCHES_ACROSS = 224, 10


@dataclass(frozen=True, kw_only=True)
class Architecture(Settings):
    """The defaults are the published CIFAR network. docs/recipes.md describes each field."""

    encoder: str = "C64 C64 P"
    branches: tuple[str, ...] = (
        "C128 C128 P",
        "C128 C128 P C256 C256 P",
        "C128 C128 P C256 C256 P C512 C512 P",
    )
    backbone: str | None = None
    backbone_config: str | None = None
    backbone_features: Literal["final", "stages"] = "final"
    backbone_stages: Literal[1, 2] = 1
    backbone_rate: NonNegative = 0.01
    backbone_statistics: Literal["kept", "updated"] = "kept"
    width: Positive = 1.0
    max_side: Count = 64
    pad_encoder: bool = True
    pad_branches: bool = True
    batch_norm_momentum: Share = 0.01

    head: Literal["places", "pooled", "linear"] = "places"
    primary_capsules: Literal["reshape", "convolutional"] = "reshape"
    routing: Literal["dynamic", "em", "attention", "self", "kmeans", "inverted"] = "dynamic"
    iterations: Count = 2
    routing_bias: bool = False
    init_std: NonNegative | None = 0.1

    decoder: Literal["dense", "convolutional"] = "dense"
    decoder_units: tuple[Count, ...] = (512, 1024)
    fusion_start: Literal["random", "average"] = "random"
    reconstruction_weight: Share = 0.0005
    reconstruction_error: Literal["mean", "sum"] = "mean"

    loss: Literal["margin", "cross_entropy"] = "margin"
    odds: Literal["squashed", "unsquashed"] = "squashed"
    level_prior: Literal["coarse", "fine", "equal"] = "coarse"
    level_weights: Literal["dynamic", "fixed"] = "dynamic"
    consistency_weight: NonNegative = 0.0

    overlap_levels: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head == "linear":
            self.require("reconstruction_weight", not self.reconstruction_weight, "0 for a linear head")
            self.require("routing", self.routing == "dynamic", "left as it is for a linear head")
        if self.routing != "dynamic":
            self.require("routing_bias", not self.routing_bias, "false, unless the routing is dynamic")
        if self.routing in ONE_STEP_ROUTINGS:
            self.require(
                "iterations", self.iterations == 1, f"1 for {self.routing} routing, which has no loop"
            )
        if (self.backbone or "").startswith("torchvision/"):
            self.require("backbone_stages", self.backbone_stages == 1, "1, unless the backbone is timm's")


def published(image_shape: Shape) -> Architecture:
    """The authors' network for Fashion-MNIST if the images have its size, and otherwise the one for CIFAR."""
    if image_shape[1:] != (28, 28):
        return Architecture()
    deep = "C128 C256 C512s3"
    return Architecture(
        encoder="C32 C64", branches=("C512k7s3", deep, deep), pad_encoder=False, pad_branches=False
    )


def paper(image_shape: Shape, train_images: int) -> Preset:
    """The published network and training."""
    return Preset(Recipe(), published(image_shape))


def quick(image_shape: Shape, train_images: int) -> Preset:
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


def efficient(image_shape: Shape, train_images: int) -> Preset:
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


def fast(image_shape: Shape, train_images: int) -> Preset:
    """`efficient`, wider and longer, for a GPU."""
    recipe, architecture = efficient(image_shape, train_images)
    epochs, batch_size = (
        _epochs_for(3_000_000, train_images, at_most=200),
        _batch_size_for(train_images, at_most=256),
    )
    return Preset(
        replace(recipe, epochs=epochs, batch_size=batch_size, erase=0.5), architecture.updated({"width": 2.0})
    )


def fine_tune(image_shape: Shape, train_images: int) -> Preset:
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


PRESETS = {"quick": quick, "paper": paper, "fast": fast, "efficient": efficient, "fine-tune": fine_tune}


def defaults(recipe: str | None, settings: Mapping[str, Any], device: torch.device) -> Defaults:
    """As `Model.defaults`: the recipe that suits the device, and what suits the head and the backbone."""
    name, routing, on_cpu = settings.get("backbone"), settings.get("routing", "dynamic"), device.type == "cpu"
    recipe = recipe or ("fine-tune" if name else "efficient" if on_cpu else "fast")
    implied: dict[str, Any] = {"reconstruction_weight": 0.0} if settings.get("head") == "linear" else {}
    if routing != "dynamic":
        implied["routing_bias"] = False
    if routing in ONE_STEP_ROUTINGS:
        implied["iterations"] = 1
    if name:
        implied["backbone_config"] = settings.get("backbone_config") or outside_config(name)
    if recipe != "fine-tune":
        return Defaults(recipe, implied)
    if not name:
        raise UsageError("the recipe fine-tune needs a --backbone, such as timm/resnet18.a1_in1k")

    network = create_network(name, implied["backbone_config"])
    if not is_plain_convnet(network):
        implied |= _GENTLE_FINE_TUNING
    elif hasattr(network, "forward_intermediates"):
        implied["backbone_stages"] = 2
    if "dinov2" in network.pretrained_cfg.get("architecture", ""):
        implied["backbone_rate"] = _DINOV2_RATE
    side, patch = max(network.pretrained_cfg["input_size"][1:]), patch_size(network)
    if on_cpu and patch >= 14 and hasattr(network, "dynamic_img_size"):  # timm interpolates its positions
        side = min(side, _CPU_PATCHES_ACROSS * patch)
    elif on_cpu and not network.pretrained_cfg.get("fixed_input_size"):
        side = min(side, _CPU_SIDE)
    return Defaults(recipe, implied, side)


def _epochs_for(images_seen: int, train_images: int, at_most: int) -> int:
    """Small collections get more epochs, so that they too get enough steps."""
    return min(at_most, max(2, round(images_seen / train_images)))


def _batch_size_for(train_images: int, at_most: int) -> int:
    """A power of two that leaves at least 16 steps an epoch where it can."""
    return min(at_most, max(8, 2 ** (train_images.bit_length() - 5)))
