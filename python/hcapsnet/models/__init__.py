"""The models that the trainer knows, by name. `base.Model` says what a model has to provide."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from hcapsnet.errors import check_names

if TYPE_CHECKING:
    from hcapsnet.models.base import Model

DEFAULT_MODEL = "h-capsnet"

# Name -> "module:class". A program may add its own. Checkpoints store the name, so it never changes.
MODELS = {
    "h-capsnet": "hcapsnet.models.hcapsnet:HCapsNet",
    "capsnet": "hcapsnet.models.capsnet:CapsNet",
    "b-cnn": "hcapsnet.models.b_cnn:BCnn",
    "condition-cnn": "hcapsnet.models.condition_cnn:ConditionCnn",
    "hd-cnn": "hcapsnet.models.hd_cnn:HdCnn",
}


def model_class(name: str) -> "type[Model]":
    """The class that `MODELS` lists under `name`, imported only now."""
    check_names("model", [name], MODELS)
    return resolve_name(MODELS[name])
