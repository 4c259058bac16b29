"""From what the user asks for to the full configuration of a new or a resumed run."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from hcapsnet import limits
from hcapsnet.data import BUILT_IN, DataOptions, Dataset
from hcapsnet.errors import UsageError, check_names
from hcapsnet.models import DEFAULT_MODEL, model_class
from hcapsnet.models.base import Preset, Shape
from hcapsnet.recipe import Recipe
from hcapsnet.runs.config import DataRecord, RunConfig
from hcapsnet.runs.devices import check_backend
from hcapsnet.runs.folder import RunFolder
from hcapsnet.settings import parse_settings

# Compiling takes tens of seconds, which only a long run on a GPU wins back.
_IMAGES_THAT_REPAY_COMPILING = 5_000_000
# They change speed and rounding, not the mathematics.
_CHANGEABLE_ON_RESUME = ("epochs", "precision", "compile", "cuda_graph", "tune_plans", "overlap_levels")
_VAL_FRACTION = 0.1
# A mirror image has the same class in these. In other data it may not: "b" becomes "d".
_SUITED_TO_FLIPS = ("fashion-mnist", "cifar10", "cifar10-dag", "cifar100", "marine-tree")


@dataclass(frozen=True)
class TrainConfig:
    """The arguments of `hcapsnet train`. None means the default or, on resuming, the stored value.

    Args:
        data: an image folder, a manifest, or the name of a built-in dataset.
        data_options: how to read and split it.
        model: a key of `hcapsnet.models.MODELS`.
        recipe: the name of one of that model's recipes.
        settings: any fields of the recipe or the architecture, as `--set` takes them.
        out: the run folder.
        init_from: an earlier run, whose settings and weights this one starts from.

    The other fields are the flags of the same names.

    Example:
        >>> TrainConfig("photos/", recipe="quick", settings={"epochs": 2}).model_name
        'h-capsnet'
    """

    data: str | os.PathLike[str] | None = None
    data_options: DataOptions = field(default_factory=DataOptions)
    model: str | None = None
    recipe: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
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

    @property
    def model_name(self) -> str:
        """The model of a new run."""
        return self.model or DEFAULT_MODEL


def with_defaults(request: TrainConfig, device: torch.device) -> TrainConfig:
    """A new run's request, completed by all that follows from it before the data is read, and checked."""
    model, options = model_class(request.model_name), request.data_options
    check_names("recipe", [] if request.recipe is None else [request.recipe], model.presets)
    given = parse_settings(request.settings, Recipe, model.architecture_class)
    limits.check_limits({**given, "--image-size": options.image_size})
    check_backend(device, request.backend or "auto")
    recipe, implied, image_size = model.defaults(request.recipe, given, device)
    settings = {**implied, **({} if request.data in _SUITED_TO_FLIPS else {"flip": False}), **given}
    if request.data not in BUILT_IN:  # which keep their published sizes and splits
        options = replace(options, image_size=options.image_size or image_size)
        # No recipe lets this depend on the images, so any shape and count will do.
        keeps_best = settings.get("keep_best", model.presets[recipe]((3, 32, 32), 1).recipe.keep_best)
        if keeps_best and options.val_fraction is None:
            options = replace(options, val_fraction=_VAL_FRACTION)
    return replace(request, recipe=recipe, settings=settings, data_options=options)


def choose_preset(request: TrainConfig, image_shape: Shape, train_images: int) -> Preset:
    """The recipe that `request` names, fitted to the training images and changed by its settings."""
    if train_images < 2:
        raise UsageError("training needs at least two images")
    preset = model_class(request.model_name).presets[str(request.recipe)](image_shape, train_images)
    recipe, architecture = preset.updated(request.settings)
    return Preset(replace(recipe, batch_size=min(recipe.batch_size, train_images)), architecture)


def configure_new_run(request: TrainConfig, dataset: Dataset) -> RunConfig:
    """The configuration of a run on `dataset`, for a request that names its recipe."""
    if len(dataset.hierarchy.paths) < 2:
        only = "/".join(dataset.hierarchy.name_rows()[0])
        raise UsageError(f"training needs at least two classes, and {dataset.source} has only {only!r}")
    recipe, architecture = choose_preset(request, dataset.image_shape, len(dataset.train))
    return RunConfig(
        model=request.model_name,
        recipe_name=str(request.recipe),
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
    settings = parse_settings(request.settings, Recipe, type(stored.architecture))
    was = {
        "model": stored.model,
        "recipe": stored.recipe_name,
        "seed": stored.seed,
        "init_from": stored.init_from,
    }
    asked = {name: getattr(request, name) for name in was if getattr(request, name) is not None}
    was |= asdict(stored.recipe) | asdict(stored.architecture)
    for name in ("test_limit", "pixel_range", "stretch", "literal"):  # the fingerprint misses these
        if value := getattr(request.data_options, name):
            was[name], asked[name] = getattr(stored.data.options, name), value
    for name, value in (asked | settings).items():
        if value != was[name] and name not in _CHANGEABLE_ON_RESUME:
            raise UsageError(f"cannot resume with {name} {value!r}: the run was started with {was[name]!r}")

    # The data may have moved. `reload_dataset` makes sure that it is still the same.
    defaults = vars(DataOptions())
    changed = {name: value for name, value in vars(request.data_options).items() if value != defaults[name]}
    data = replace(stored.data, options=replace(stored.data.options, **changed))
    recipe, architecture = Preset(stored.recipe, stored.architecture).updated(settings)
    backend = request.backend or stored.backend
    return replace(stored, recipe=recipe, architecture=architecture, data=data, backend=backend)


def steps_per_epoch(recipe: Recipe, train_images: int) -> int:
    """The whole batches that the images fill, up to the recipe's limit."""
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
