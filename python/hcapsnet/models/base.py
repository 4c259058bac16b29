"""What the trainer, the classifier and the report need from a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from hcapsnet.hierarchy import Hierarchy
from hcapsnet.recipe import Recipe
from hcapsnet.settings import Settings
from hcapsnet_ext import routing_path
from hcapsnet_ext.layers.routed import RoutedLayer

T = TypeVar("T")
Shape = tuple[int, int, int]  # channels, height and width, of an image or of a feature map


class Preset(NamedTuple):
    """What `--recipe NAME` stands for."""

    recipe: Recipe
    architecture: Settings

    def updated(self, settings: Mapping[str, Any]) -> "Preset":
        """A copy with `settings`, each of which names a field of the recipe or of the architecture."""
        of_recipe = {name: settings[name] for name in Recipe.names() if name in settings}
        others = {name: value for name, value in settings.items() if name not in of_recipe}
        return Preset(self.recipe.updated(of_recipe), self.architecture.updated(others))


class Defaults(NamedTuple):
    """What a model chooses for a new run, wherever the user has not chosen."""

    recipe: str
    settings: Mapping[str, Any]
    image_size: int | None = None


# Makes a preset from the image shape and the number of training images.
PresetFactory = Callable[[Shape, int], Preset]


def for_each_level(choices: Sequence[T], levels: int) -> list[T]:
    """Spread `choices`, such as a paper's three, over any depth. The finest level gets the last."""
    positions = [level / (levels - 1) if levels > 1 else 1 for level in range(levels)]
    return [choices[int(position * (len(choices) - 1) + 0.5)] for position in positions]


class Target(NamedTuple):
    """The labels of one level."""

    classes: Tensor  # [B, K]: multi-hot, soft after MixUp, all zero where the level is unlabelled
    known: Tensor  # [B]: 1 where labelled, 0 where not, in between for a mix of the two

    def mean(self, losses: Tensor) -> Tensor:
        """The mean of per-sample `losses` over the labelled samples."""
        return (losses * self.known).sum() / self.known.sum().clamp(min=1)

    def distribution(self) -> Tensor:
        """The labels as probabilities [B, K]: a class with two parents gives each a half."""
        return self.classes / self.classes.sum(1, keepdim=True).clamp(min=1e-6)


@dataclass
class Output:
    """What a model makes of a batch of images."""

    scores: list[Tensor]  # for each level [B, K], from 0 to 1
    capsules: list[Tensor] = field(default_factory=list)  # for each level that has them, [B, K, E]
    extras: dict[str, Any] = field(default_factory=dict)  # whatever else the model's own loss needs


class Model(nn.Module):
    """A classifier with scores at every level of a hierarchy.

    On a GPU `forward`, `loss` and `after_step` are captured once in a CUDA graph and replayed. So they never
    read a tensor's value on the host, and whatever changes between epochs is either a buffer that is
    updated in place, or follows from `stage`. All state that a resumed run needs is in `state_dict()`.
    """

    architecture_class: ClassVar[type[Settings]]
    presets: ClassVar[Mapping[str, PresetFactory]]

    level_weights: Tensor  # each level's weight in the loss, logged every epoch
    pixel_mean: Tensor  # of the training images scaled to 0..1
    pixel_std: Tensor

    def __init__(self, hierarchy: Hierarchy, image_shape: Shape, architecture: Any, backend: str) -> None:
        """Subclasses take the same four arguments, and never download anything here."""
        super().__init__()
        self.hierarchy = hierarchy
        self.image_shape = image_shape
        self.architecture = architecture
        self.backend = backend
        self.stage = 0
        self.register_buffer("level_weights", torch.ones(len(hierarchy.sizes)))
        self.register_buffer("pixel_mean", torch.tensor(0.0))
        self.register_buffer("pixel_std", torch.tensor(1.0))

    @classmethod
    def default_recipe(cls, device: torch.device) -> str:
        """The key of `presets` to use if the user names none."""
        return "paper"

    @classmethod
    def defaults(cls, recipe: str | None, settings: Mapping[str, Any], device: torch.device) -> Defaults:
        """What follows from the `recipe` and the `settings` that the user gave, before any data is read."""
        return Defaults(recipe or cls.default_recipe(device), {})

    def standardise(self, pixels: Tensor) -> Tensor:
        """Pixels from 0 to 255 as `forward` takes them."""
        return (pixels.float() / 255 - self.pixel_mean) / self.pixel_std

    def to_unit_range(self, images: Tensor) -> Tensor:
        """Standardised images on a scale of 0 to 1."""
        return images * self.pixel_std + self.pixel_mean

    def forward(self, images: Tensor, targets: Sequence[Target] | None = None) -> Output:
        """Score standardised `images` [B, C, H, W]. `targets` is given in training only."""
        raise NotImplementedError

    def loss(self, output: Output, images: Tensor, targets: Sequence[Target]) -> Tensor:
        """A scalar that depends on every parameter that requires a gradient."""
        raise NotImplementedError

    def start_run(self, labels: Tensor) -> None:
        """Called once before a new run, with the training labels [N, levels]: may fetch weights."""

    def start_epoch(self, epoch: int, epochs: int) -> None:
        """Called after `train()` when an epoch (from 0) starts or resumes, so it must bear repeating.

        To freeze parameters or to take another path through `forward` or `loss`, also change `stage`.
        """

    def after_step(self) -> None:
        """Called without gradients after each optimiser step, to constrain parameters in place."""

    def end_epoch(self, accuracy: Sequence[float | None]) -> None:
        """Called with each level's running training accuracy; None where no image was labelled."""

    def learning_rate_factor(self, parameter_name: str) -> float:
        """The factor on the recipe's learning rate for the parameter of that name."""
        return 1.0

    def reconstruct(self, capsules: Sequence[Tensor], masks: Sequence[Tensor]) -> Tensor | None:
        """Images [B, C, H, W] from 0 to 1, decoded from the capsules that `masks` [B, K] let through.

        None if the model has no decoder.
        """
        return None

    def coupling_maps(self, images: Tensor) -> list[Tensor]:
        """For each level in `Output.capsules`, how much each place couples to each class: [B, K, h, w].

        Empty if the model has no capsules that belong to places in the image.
        """
        return []

    def parameter_count(self) -> int:
        """The number of weights, whether they learn or not."""
        return sum(parameter.numel() for parameter in self.parameters())

    def routing_path(self) -> str | None:
        """The routing code that runs on the model's device; None if the model routes nothing."""
        if not any(isinstance(module, RoutedLayer) for module in self.modules()):
            return None
        return routing_path(self.level_weights.device, self.backend)
