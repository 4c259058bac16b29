"""Everything that defines a run, as config.json and every checkpoint hold it."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import msgspec
import torch

from hcapsnet.data import DataOptions, Dataset, ImageShape
from hcapsnet.data.record import ImageRecord, PixelMoments
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.models import model_class
from hcapsnet.models.base import Model
from hcapsnet.recipe import Recipe


@dataclass(frozen=True)
class DataRecord:
    """The data that a run was trained on."""

    name: str
    source: str  # a built-in name or an absolute path
    options: DataOptions
    note: str
    fingerprint: str  # of the training split, so that a run is not resumed on other data
    # What the checkpoint knows of the images' content. `upgrade.image_record` makes a record of any of these.
    images: ImageRecord | PixelMoments | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, dataset: Dataset, options: DataOptions) -> "DataRecord":
        options = replace(options, pixel_range=dataset.train.pixel_range)
        return cls(dataset.name, dataset.source, options, dataset.note, dataset.fingerprint(), dataset.record)

    def is_gone(self) -> bool:
        return os.path.isabs(self.source) and not os.path.exists(self.source)


@dataclass(frozen=True)
class RunConfig:
    """A run's model, settings and data, with every default settled."""

    model: str
    recipe_name: str
    recipe: Recipe
    architecture: Any  # an instance of the model's `architecture_class`
    seed: int
    backend: str
    data: DataRecord
    hierarchy: Hierarchy
    image_shape: ImageShape
    init_from: str | None = None  # the run whose weights this one started from

    def build_model(self, device: torch.device, backend: str) -> Model:
        """The untrained network: the same for the same seed, whatever the device or the caller's seed."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.seed)
            model = model_class(self.model)(self.hierarchy, self.image_shape, self.architecture, backend)
        for module in model.modules():
            # Convolutions only: `model.to(memory_format=...)` would also reorder the routing weights.
            if isinstance(module, torch.nn.Conv2d):
                module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
        return model.to(device)

    def to_dict(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "recipe_name": self.recipe_name,
            "recipe": self.recipe.to_dict(),
            "architecture": self.architecture.to_dict(),
            "seed": self.seed,
            "backend": self.backend,
            "data": {key: value for key, value in asdict(self.data).items() if key != "images"},
            "hierarchy": self.hierarchy.to_dict(),
            "image_shape": list(self.image_shape),
            "init_from": self.init_from,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "RunConfig":
        """The inverse of `to_dict`. msgspec checks the types of the plain values."""
        parts = {
            "recipe": Recipe().updated(stored["recipe"]),
            "architecture": model_class(stored["model"]).architecture_class().updated(stored["architecture"]),
            "data": {**stored["data"], "options": DataOptions(**stored["data"]["options"])},
            "hierarchy": Hierarchy.from_dict(stored["hierarchy"]),
        }
        return msgspec.convert({**stored, **parts}, cls)
