"""Refuse a run whose weights cannot fit, before the memory is taken."""

import torch

from hcapsnet import limits
from hcapsnet.errors import UsageError
from hcapsnet.formatting import counted
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.models import model_class
from hcapsnet.models.base import Preset, Shape

_FEWER_WEIGHTS = "lower --set width, decoder_units or max_side, or use fewer --levels"
_FLOAT32 = 4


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
