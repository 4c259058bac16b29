"""From what the user asks for to the full configuration of a new or a resumed run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from hcapsnet import limits
from hcapsnet.data import BUILT_IN, DataOptions, Dataset, ImageShape
from hcapsnet.errors import UsageError
from hcapsnet.models import DEFAULT_MODEL, model_class
from hcapsnet.models.backbone import describe, has_batch_norm
from hcapsnet.models.base import Preset
from hcapsnet.recipe import Recipe
from hcapsnet.runs.config import DataRecord, RunConfig
from hcapsnet.runs.folder import RunFolder
from hcapsnet.settings import check_names

# Compiling takes tens of seconds, which only a long run on a GPU wins back.
_IMAGES_THAT_REPAY_COMPILING = 5_000_000
# They change speed and rounding, not the mathematics.
_CHANGEABLE_ON_RESUME = ("epochs", "precision", "compile", "cuda_graph", "overlap_levels")
_FINE_TUNE = "fine-tune"
_VAL_FRACTION = 0.1
# Transformers and ConvNeXts forget their pretraining at the rate that suits a ResNet.
_RATE_WITHOUT_BATCH_NORM = 0.005


@dataclass(frozen=True)
class TrainConfig:
    """The arguments of `hcapsnet train`. None means the default, or on resuming the stored value."""

    data: str | os.PathLike[str] | None = None
    data_options: DataOptions = field(default_factory=DataOptions)
    model: str | None = None
    recipe: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # any recipe or architecture fields
    seed: int | None = None
    device: str | None = None
    backend: str | None = None
    out: str | os.PathLike[str] | None = None
    resume: bool = False
    overwrite: bool = False
    tensorboard: bool = False
    quiet: bool = False
    init_from: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.seed is not None and not 0 <= self.seed < 2**32:
            raise UsageError(f"the seed must be from 0 to {2**32 - 1}, not {self.seed}")
        if "" in (self.data, self.out):  # as from an unset shell variable; a path would read it as "."
            raise UsageError(f"{'DATA' if self.data == '' else '--out'} is empty")
        if self.init_from is not None:
            object.__setattr__(self, "init_from", os.path.abspath(RunFolder(self.init_from).path))
        if self.resume and self.overwrite:
            raise UsageError("choose one of --resume and --overwrite")


def check_new_run(request: TrainConfig) -> None:
    """Find the mistakes that can be found before the data is read."""
    model = model_class(request.model or DEFAULT_MODEL)
    if request.recipe is not None and request.recipe not in model.presets:
        raise UsageError(f"this model has no recipe {request.recipe!r}; it has {', '.join(model.presets)}")
    _, architecture = _with_settings(Preset(Recipe(), model.architecture_class()), request.settings)
    limits.check_settings(architecture.to_dict())
    limits.check_image_size(request.data_options.image_size)


def with_defaults(request: TrainConfig, device: torch.device) -> TrainConfig:
    """A new run's recipe, and the data options that follow from it. Built-in datasets stay as published."""
    model = model_class(request.model or DEFAULT_MODEL)
    _, architecture = _with_settings(Preset(Recipe(), model.architecture_class()), request.settings)
    backbone = getattr(architecture, "backbone", None)
    name = request.recipe or (_FINE_TUNE if backbone else model.default_recipe(device))
    if name == _FINE_TUNE and not backbone:
        raise UsageError(f"the recipe {_FINE_TUNE} needs a --backbone, such as timm/resnet18.a1_in1k")
    if name == _FINE_TUNE and backbone:
        request = replace(request, settings={**_settings_for(backbone), **request.settings})
    options = request.data_options
    if request.data not in BUILT_IN:
        if name == _FINE_TUNE and backbone and options.image_size is None:
            options = replace(options, image_size=describe(backbone).side)
        recipe, _ = _with_settings(model.presets[name]((3, 32, 32), 1), request.settings)  # for any data
        if recipe.keep_best and options.val_fraction is None:
            options = replace(options, val_fraction=_VAL_FRACTION)
    return replace(request, recipe=name, data_options=options)


def _settings_for(backbone: str) -> dict[str, Any]:
    """What `fine-tune` sets by the kind of backbone."""
    if not has_batch_norm(backbone):
        return {"backbone_rate": _RATE_WITHOUT_BATCH_NORM}
    return {"backbone_stages": 2} if backbone.startswith("timm/") else {}


def choose_preset(request: TrainConfig, recipe_name: str, image_shape: ImageShape, images: int) -> Preset:
    preset = model_class(request.model or DEFAULT_MODEL).presets[recipe_name](image_shape, images)
    recipe, architecture = _with_settings(preset, request.settings)
    return Preset(replace(recipe, batch_size=min(recipe.batch_size, images)), architecture)


def configure_new_run(request: TrainConfig, dataset: Dataset, device: torch.device) -> RunConfig:
    model_name = request.model or DEFAULT_MODEL
    model = model_class(model_name)
    recipe_name = request.recipe or model.default_recipe(device)
    images = len(dataset.train)
    if images < 2:
        raise UsageError("training needs at least two images")
    if len(dataset.hierarchy.paths) < 2:
        only = "/".join(dataset.hierarchy.name_rows()[0])
        raise UsageError(f"training needs at least two classes, and {dataset.source} has only {only!r}")
    recipe, architecture = choose_preset(request, recipe_name, dataset.image_shape, images)
    return RunConfig(
        model=model_name,
        recipe_name=recipe_name,
        recipe=recipe,
        architecture=architecture,
        seed=request.seed or 0,
        backend=request.backend or "auto",
        data=DataRecord.of(dataset, request.data_options),
        hierarchy=dataset.hierarchy,
        image_shape=dataset.image_shape,
        init_from=None if request.init_from is None else os.fspath(request.init_from),
    )


def configure_resumed_run(request: TrainConfig, stored: RunConfig) -> RunConfig:
    """`stored`, with what may change on resuming. Anything else that `request` contradicts is an error."""
    recipe, architecture = _with_settings(Preset(stored.recipe, stored.architecture), request.settings)
    was = {
        "model": stored.model,
        "recipe": stored.recipe_name,
        "seed": stored.seed,
        "init_from": stored.init_from,
    }
    asked = {name: getattr(request, name) for name in was if getattr(request, name) is not None}
    was |= stored.recipe.to_dict() | stored.architecture.to_dict()
    asked |= recipe.to_dict() | architecture.to_dict()
    for name in ("test_limit", "pixel_range"):  # the data options that the fingerprint misses
        if (value := getattr(request.data_options, name)) is not None:
            was[name], asked[name] = getattr(stored.data.options, name), value
    for name, value in asked.items():
        if value != was[name] and name not in _CHANGEABLE_ON_RESUME:
            raise UsageError(f"cannot resume with {name} {value!r}: the run was started with {was[name]!r}")

    # The data may have moved. `reload_dataset` makes sure that it is still the same.
    given, defaults = request.data_options, DataOptions()
    names = [option.name for option in fields(DataOptions)]
    changed = {
        name: getattr(given, name) for name in names if getattr(given, name) != getattr(defaults, name)
    }
    data = replace(stored.data, options=replace(stored.data.options, **changed))
    backend = request.backend or stored.backend
    return replace(stored, recipe=recipe, architecture=architecture, data=data, backend=backend)


def steps_per_epoch(recipe: Recipe, train_images: int) -> int:
    whole_batches = train_images // recipe.batch_size
    return min(whole_batches, recipe.steps_per_epoch or whole_batches)


def fit_to_device(recipe: Recipe, device: torch.device, train_images: int) -> Recipe:
    """Settle `precision` and `compile`. The stored recipe leaves them open, so a run can change machines."""
    on_gpu = device.type == "cuda"
    has_bfloat16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    images = recipe.epochs * steps_per_epoch(recipe, train_images) * recipe.batch_size
    worth_compiling = has_bfloat16 and images >= _IMAGES_THAT_REPAY_COMPILING
    precision = recipe.precision
    if precision in (None, "fastest"):
        cpu: Mapping[str, Any] = (
            getattr(torch.cpu, "get_capabilities", dict)() if precision and not on_gpu else {}
        )
        precision = "bfloat16" if has_bfloat16 or cpu.get("avx512_bf16") else "float32"
    return replace(
        recipe,
        precision=precision,
        compile=worth_compiling if recipe.compile is None else recipe.compile,
    )


def _with_settings(preset: Preset, settings: Mapping[str, Any]) -> Preset:
    recipe, architecture = preset
    check_names(settings, recipe.names() + architecture.names())
    if settings.get("head") == "linear":  # it has no capsules to decode
        settings = {"reconstruction_weight": 0.0, **settings}
    return Preset(
        recipe.updated({name: value for name, value in settings.items() if name in recipe.names()}),
        architecture.updated({name: value for name, value in settings.items() if name not in recipe.names()}),
    )
