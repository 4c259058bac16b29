"""The models that the trainer knows, by name. `base.Model` says what a model has to provide."""

from importlib import import_module
from typing import TYPE_CHECKING

from hcapsnet.errors import UsageError

if TYPE_CHECKING:
    from hcapsnet.models.base import Model

DEFAULT_MODEL = "h-capsnet"

# Name -> "module:class" inside this package. Checkpoints store the name, so it never changes.
MODELS = {
    "h-capsnet": "hcapsnet:HCapsNet",
    "capsnet": "capsnet:CapsNet",
    "b-cnn": "b_cnn:BCnn",
    "condition-cnn": "condition_cnn:ConditionCnn",
    "hd-cnn": "hd_cnn:HdCnn",
}


def model_class(name: str) -> "type[Model]":
    if name not in MODELS:
        raise UsageError(f"unknown model {name!r}; the models are {', '.join(MODELS)}")
    module, _, attribute = MODELS[name].partition(":")
    return getattr(import_module(f"{__name__}.{module}"), attribute)
