"""Find a pretrained classifier in timm or torchvision, and build it without its last layer."""

import json
from contextlib import suppress
from types import ModuleType
from typing import Any

from torch import nn

from hcapsnet.errors import UsageError

# Pretrained, these turn ImageNet's normalisation into -1 to 1 themselves, and have side heads.
_INCEPTIONS = ("googlenet", "inception_v3")
_HEAD_PARTS = ("avgpool", "dropout", "fc", "classifier")


def create_network(name: str, config: str | None = None, *, weights: bool = False, **options: Any) -> Any:
    """A network that turns images into the features that its classifier saw.

    Args:
        name: "timm/NAME" or "torchvision/NAME".
        config: what `outside_config` gave for that name. With it, nothing has to be looked up.
        weights: whether to load the pretrained weights, which may download them.
        options: further arguments of `timm.create_model`. torchvision heeds only `features_only`.

    Returns:
        A module whose `pretrained_cfg` has the `input_size`, `mean` and `std` that the weights expect.
    """
    library, _, model = name.partition("/")
    if library == "torchvision":
        return _from_torchvision(model, weights, options.get("features_only", False))
    if library != "timm":
        raise UsageError(f"name a backbone as timm/NAME or torchvision/NAME, not {name!r}")
    source = json.loads(config) if config and not weights else {"model_name": model}
    options = source | {"pretrained": weights, "num_classes": 0, "checkpoint_path": None} | options
    try:
        with suppress(TypeError):  # only networks of a fixed size take one
            return _timm().create_model(**options)
        return _timm().create_model(**options | {"img_size": None})
    except (RuntimeError, ValueError, AssertionError) as error:
        raise UsageError(f"timm cannot build {model!r}: {error}") from error


def outside_config(name: str) -> str | None:
    """JSON that describes a network of the Hugging Face Hub or of a local folder; None for other names."""
    source, _, place = name.removeprefix("timm/").partition(":")
    if source not in ("hf-hub", "hf_hub", "local-dir") or not name.startswith("timm/"):
        return None
    hub = _timm().models._hub  # which `timm.models` exports only in part
    read = hub.load_model_config_from_path if source == "local-dir" else hub.load_model_config_from_hf
    try:
        found, architecture, arguments = read(place)
    except Exception as error:  # the Hub's client raises many types
        raise UsageError(
            f"cannot read timm's config.json of {place}: {' '.join(str(error).split())}"
        ) from error
    expected = {key: found[key] for key in ("input_size", "fixed_input_size", "mean", "std") if key in found}
    return json.dumps({**arguments, "model_name": architecture, "pretrained_cfg_overlay": expected})


def is_plain_convnet(network: nn.Module) -> bool:
    """Whether it has BatchNorm, and neither attention nor LayerNorm, as a ResNet or an EfficientNet."""
    kinds = " ".join({type(module).__name__ for module in network.modules()})
    return "BatchNorm" in kinds and not any(word in kinds for word in ("Attention", "Attn", "LayerNorm"))


def patch_size(network: nn.Module) -> int:
    """The side of the patches that a transformer cuts images into; 1 for other networks."""
    sizes = (getattr(module, "patch_size", None) for module in network.modules() if hasattr(module, "proj"))
    first = next(filter(None, sizes), None)
    return first[0] if isinstance(first, tuple) else 1


def _timm() -> ModuleType:
    try:
        import timm
    except ImportError as error:
        raise UsageError("a timm backbone needs the timm package: pip install timm") from error
    return timm


def _from_torchvision(name: str, weights: bool, features_only: bool) -> nn.Module:
    from torchvision import models

    if name not in models.list_models(models):
        raise UsageError(f"torchvision has no classification model {name!r}")
    transform = models.get_model_weights(name).DEFAULT.transforms()
    options = {"init_weights": False} if name in _INCEPTIONS else {}
    network = models.get_model(name, weights="DEFAULT" if weights else None, **options)
    if isinstance(network, models.SwinTransformer | models.VisionTransformer | models.MaxVit):
        raise UsageError(f"torchvision's {name} is not convolutional; take transformers from timm")
    if name in _INCEPTIONS:
        transform.mean = transform.std = (0.5,) * 3
        network.aux_logits = network.transform_input = False
        network.aux1 = network.aux2 = network.AuxLogits = None
    linears = [key for key, module in network.named_modules() if isinstance(module, nn.Linear)]
    if linears and not features_only:
        network.set_submodule(linears[-1], nn.Identity())
    elif hasattr(network, "features"):
        network = network.features
    else:
        network = nn.Sequential(*(part for key, part in network.named_children() if key not in _HEAD_PARTS))
    side = transform.crop_size[0]
    network.pretrained_cfg = {"input_size": (3, side, side), "mean": transform.mean, "std": transform.std}
    return network
