"""The tables that `hcapsnet reproduce` knows, and the training run behind each of their rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hcapsnet.models import DEFAULT_MODEL
from hcapsnet.recipe import Recipe

LEVELS = ("coarse", "medium", "fine")


@dataclass(frozen=True)
class Row:
    description: str
    model: str = DEFAULT_MODEL
    recipe: str = "paper"
    settings: Mapping[str, Any] = field(default_factory=dict)
    recipe_by_dataset: Mapping[str, str] = field(default_factory=dict)
    shifts_as_h_capsnet: bool = False

    def recipe_for(self, dataset: str) -> str:
        return self.recipe_by_dataset.get(dataset, self.recipe)

    def settings_for(self, dataset: str) -> dict[str, Any]:
        unshifted = self.shifts_as_h_capsnet and dataset == "marine-tree"  # as its authors trained it
        return {**self.settings, **({"shift": 0.0} if unshifted else {})}


@dataclass(frozen=True)
class Table:
    title: str
    rows: tuple[str, ...]
    columns: tuple[str, ...]  # keys of `figures.of_run`
    datasets: tuple[str, ...]
    other_datasets: tuple[str, ...] = ()  # run only when named
    shows_layers: bool = False
    remark: str = ""


def _h_capsnet(description: str, **settings: Any) -> Row:
    return Row(description, settings=settings, shifts_as_h_capsnet=True)


def _augmented(row: Row) -> Row:
    settings = {"mixup": Recipe.mixup, "shift": Recipe.shift}
    description = f"{row.description}, with H-CapsNet's augmentation"
    return Row(description, row.model, row.recipe, settings, row.recipe_by_dataset, shifts_as_h_capsnet=True)


def _xi(description: str, **settings: Any) -> Row:
    return Row(description, "capsnet", "xi", settings)


def _for_50_epochs(row: Row) -> Row:
    return _xi(row.description, **row.settings, epochs=50)


_BASELINES = {
    "capsnet": Row("CapsNet, Noor's sizes", "capsnet", "noor"),
    "hd-cnn": Row("HD-CNN", "hd-cnn"),
    "b-cnn": Row("B-CNN", "b-cnn", recipe_by_dataset={"cifar100": "cifar100"}),
    "condition-cnn": Row("Condition-CNN", "condition-cnn"),
}
_COMPARED = {
    "h-capsnet": _h_capsnet("H-CapsNet"),
    **_BASELINES,
    "capsnet-sabour": Row("CapsNet, Sabour's sizes", "capsnet"),
    **{f"{name}-augmented": _augmented(row) for name, row in _BASELINES.items()},
}
_ABLATIONS = {
    "no-extractors": _h_capsnet("no feature extractors", branches=[]),
    "no-encoder": _h_capsnet("no encoder", encoder=""),
    "neither": _h_capsnet("neither of the two", branches=[], encoder=""),
    "no-reconstruction": _h_capsnet("no reconstruction", reconstruction_weight=0),
    "fixed-weights": _h_capsnet("fixed level weights", level_weights="fixed", level_prior="fine"),
}
_READINGS = {
    "fine-prior": _h_capsnet("level prior that favours fine levels", level_prior="fine"),
    "summed-error": _h_capsnet("summed reconstruction error", reconstruction_error="sum"),
    "no-shifts": _h_capsnet("MixUp without shifts", shift=0),
    "padded-encoder": _h_capsnet("padded encoder", pad_encoder=True),
    "conv-primary": _h_capsnet("convolutional primary capsules", primary_capsules="convolutional"),
    "conv-decoders": _h_capsnet("convolutional decoders", decoder="convolutional"),
}
_ENSEMBLE = {"ensemble": 4, "none_of_the_above": True}
_XI_ALSO_LONG = {
    "baseline": _xi("baseline"),
    "64-types": _xi("64 capsule types", capsule_types=64),
    "4-ensemble": _xi("ensemble of 4", **_ENSEMBLE),
    "2-conv": _xi("2 convolutions", convolutions=2),
    "4-ensemble-2-conv": _xi("ensemble of 4, 2 convolutions", **_ENSEMBLE, convolutions=2),
}
_XI = {
    **_XI_ALSO_LONG,
    "7-ensemble-2-conv": _xi("ensemble of 7, 2 convolutions", **_ENSEMBLE | {"ensemble": 7}, convolutions=2),
    "weak-reconstruction": _xi(
        "ensemble of 4, 2 convolutions, reconstruction scale 0.0001",
        **_ENSEMBLE,
        convolutions=2,
        reconstruction_weight=0.0001,
    ),
    "exponential": _xi("exponential activation", activation="exponential"),
    "none-of-the-above": _xi("a none-of-the-above class", none_of_the_above=True),
    "stacked-naive": _xi("an extra capsule layer, naive", stacked_layers=1, rescale=False),
    "stacked": _xi("an extra capsule layer, rescaled", stacked_layers=1),
}
_XI_LONG = {f"{name}-50": _for_50_epochs(row) for name, row in _XI_ALSO_LONG.items()}

# A row's name is part of its run folders' names, and tables that share a row share its runs.
ROWS = {
    **_COMPARED,
    **_ABLATIONS,
    **_READINGS,
    **_XI,
    **_XI_LONG,
    "rescaled": _xi("no extra layer, rescaled", rescale=True),
    "fast": Row("H-CapsNet, recipe fast", recipe="fast"),
    "fast-10": Row("H-CapsNet, recipe fast for 10 epochs", recipe="fast", settings={"epochs": 10}),
}

_ACCURACY = tuple(f"{level} accuracy" for level in LEVELS)
_PER_LEVEL = tuple(f"{level} {name}" for level in LEVELS for name in ("precision", "recall", "F1"))
_AGREEMENT = ("consistency", "exact match")
_HIERARCHICAL = ("hierarchical precision", "hierarchical recall", "hierarchical F1", *_AGREEMENT)
_BOTH_DECODINGS = tuple(prefix + name for prefix in ("", "path ") for name in (*_ACCURACY, *_AGREEMENT))
_TIMES = ("training seconds", "start-up seconds")
_MAIN_DATASETS = ("fashion-mnist", "cifar10", "cifar100")
_ALL_DATASETS = ("fashion-mnist", "cifar10", "cifar10-dag", "cifar100", "marine-tree")
_DAG = "The published cifar10-dag figures score only one parent of each class, and ours any parent."


def _of_h_capsnet(title: str, rows: Mapping[str, Row], columns: tuple[str, ...], remark: str = _DAG) -> Table:
    return Table(title, tuple({"h-capsnet": None, **rows}), columns, _ALL_DATASETS, remark=remark)


def _of_xi(title: str, rows: Iterable[str]) -> Table:
    return Table(title, tuple(rows), ("fine accuracy",), ("cifar10",), ("fashion-mnist", "mnist"))


TABLES = {
    "accuracy": _of_h_capsnet("H-CapsNet and its baselines: accuracy", _COMPARED, _ACCURACY),
    "per-level": _of_h_capsnet("H-CapsNet and its baselines: per-level metrics", _COMPARED, _PER_LEVEL),
    "hierarchical": _of_h_capsnet(
        "H-CapsNet and its baselines: hierarchical metrics", _COMPARED, _HIERARCHICAL
    ),
    "ablations": _of_h_capsnet(
        "H-CapsNet's ablations",
        _ABLATIONS,
        _ACCURACY,
        f"{_DAG} Its published ablations are those of cifar10 plus a constant, so they are no targets.",
    ),
    "readings": _of_h_capsnet("H-CapsNet where its paper and its code differ", _READINGS, _ACCURACY),
    "xi": _of_xi("The CapsNet variants of Xi, Bing and Jin, 25 epochs", _XI),
    "xi-50": _of_xi("The CapsNet variants of Xi, Bing and Jin, 50 epochs", _XI_LONG),
    "stacking": replace(
        _of_xi("CapsNet with an extra capsule layer", ("baseline", "stacked", "stacked-naive", "rescaled")),
        shows_layers=True,
    ),
    "recipes": Table(
        "H-CapsNet's paper and fast recipes",
        ("h-capsnet", "fast", "fast-10"),
        (*_BOTH_DECODINGS, *_TIMES),
        _MAIN_DATASETS,
        remark="Start-up is the time spent compiling and capturing the step.",
    ),
}
