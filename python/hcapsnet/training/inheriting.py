"""What a run that starts with `--init-from` takes over from the earlier one."""

from dataclasses import replace

import torch

from hcapsnet.errors import UsageError
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.models import DEFAULT_MODEL
from hcapsnet.models.base import Model
from hcapsnet.runs.config import RunConfig
from hcapsnet.training.config import TrainConfig


def inherit_settings(request: TrainConfig, earlier: RunConfig) -> TrainConfig:
    """`request`, with the earlier run's settings and image size wherever it names none."""
    if {earlier.model, request.model_name} != {DEFAULT_MODEL}:
        raise UsageError(f"--init-from works for the model {DEFAULT_MODEL} only")
    if request.recipe not in (None, earlier.recipe_name):
        raise UsageError(f"--init-from keeps the recipe {earlier.recipe_name}; change its fields with --set")
    for name in ("routing", "backbone"):  # other weights of the same shapes would be overwritten
        if request.settings.get(name) not in (None, kept := getattr(earlier.architecture, name)):
            raise UsageError(f"--init-from keeps the earlier run's {name}, which is {kept}")
    given, (_, height, width) = request.data_options, earlier.image_shape
    options = replace(
        given,
        image_size=given.image_size or (height if height == width else None),
        pixel_range=given.pixel_range or earlier.data.options.pixel_range,
        stretch=given.stretch or earlier.data.options.stretch,
    )
    settings = earlier.recipe.to_dict() | earlier.architecture.to_dict()
    del settings["flip"]  # a new class may be the mirror image of another
    return replace(
        request, recipe=earlier.recipe_name, settings={**settings, **request.settings}, data_options=options
    )


@torch.no_grad()
def inherit_weights(model: Model, earlier: Model) -> None:
    """Copy the weights. A class keeps its own wherever it now stands, and a new class starts afresh."""
    ours, theirs = model.state_dict(), earlier.state_dict()
    encoders = [
        {k: v.shape for k, v in state.items() if k.startswith("encoder.")} for state in (ours, theirs)
    ]
    if encoders[0] != encoders[1]:
        raise UsageError(
            "the weights of --init-from do not fit: keep its encoder, width, backbone and image size, and "
            f"its {'grey' if earlier.image_shape[0] == 1 else 'colour'} images"
        )
    new, old = _indices(model.hierarchy), _indices(earlier.hierarchy)
    for name in (ours.keys() & theirs.keys()) - {"level_weights"}:
        target, source = ours[name], theirs[name]
        if (axis := _class_axis(model, name)) < 0:
            if target.shape == source.shape:
                target.copy_(source)
        elif target.select(axis, 0).shape == source.select(axis, 0).shape:
            for names in new.keys() & old.keys():
                if len(names) - 1 == int(name.split(".")[1]):
                    target.select(axis, new[names]).copy_(source.select(axis, old[names]))


def _class_axis(model: Model, name: str) -> int:
    """The axis along which the tensor of that name has its level's classes, or -1 if there is none."""
    owner, _, own_name = name.rpartition(".")
    if owner.startswith("branches.") and owner.endswith(".linear"):
        return 0
    return getattr(model.get_submodule(owner), "parameter_axes", {}).get(own_name, "").find("J")


def _indices(hierarchy: Hierarchy) -> dict[tuple[str, ...], int]:
    """Each class's index on its level, by the names from the top down to it."""
    return {
        names[: level + 1]: path[level]
        for names, path in zip(hierarchy.name_rows(), hierarchy.paths, strict=True)
        for level in range(len(names))
    }
