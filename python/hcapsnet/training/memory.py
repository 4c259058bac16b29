"""Refuse a run whose weights or scores cannot fit, before the memory is taken."""

from collections.abc import Mapping
from itertools import combinations

import torch

from hcapsnet import limits
from hcapsnet.errors import UsageError
from hcapsnet.formatting import counted
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.models import model_class
from hcapsnet.models.base import Preset, Shape

_FEWER_WEIGHTS = "lower --set width, decoder_units or max_side, or use fewer --levels"
_FLOAT32 = 4


def check_classes(hierarchy: Hierarchy, images: Mapping[str, int]) -> None:
    """Refuse a hierarchy that is too large, alone or for scoring `images`, a count for each split."""
    limits.check_level_sizes(hierarchy.sizes)
    ancestors = sum(upper * lower for upper, lower in combinations(hierarchy.sizes, 2))
    limits.check_memory({"the classes' ancestors": ancestors}, "use fewer --levels")
    classes, scored = sum(hierarchy.sizes), max(images.get("val", 0), images.get("test", 0))
    scores = {f"the scores of {scored:,} images in {classes:,} classes": 2 * _FLOAT32 * scored * classes}
    limits.check_memory(scores, "set a --test-limit")


def check_weights(
    model: str, preset: Preset, hierarchy: Hierarchy, shape: Shape, device: torch.device
) -> None:
    """Refuse a model whose weights, gradients and optimiser state do not fit on `device`."""
    try:
        with torch.device("meta"):  # tensors with sizes and no memory
            weights = model_class(model)(hierarchy, shape, preset.architecture, "reference").parameter_count()
    except Exception as error:
        if isinstance(error, OverflowError) or "overflow" in str(error).lower():
            raise UsageError(f"the model has more weights than any memory holds; {_FEWER_WEIGHTS}") from error
        if "meta" in str(error).lower():  # some networks cannot be built without real values
            return
        raise
    moments = 2 if preset.recipe.optimizer.startswith("adam") else 1
    # The weights and the moments are copied for a checkpoint or a warm-up, while the gradients exist.
    needs = {
        f"{counted(weights, 'weight')} and their optimiser": (2 * (1 + moments) + 1) * _FLOAT32 * weights
    }
    free = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    limits.check_memory(needs, _FEWER_WEIGHTS, free)
