"""A pretrained torchvision or timm network as the shared encoder."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hcapsnet.data import ImageShape
from hcapsnet.errors import UsageError

# Larger feature maps are pooled, which bounds the number of primary capsules.
_MAX_FEATURE_SIDE = 16
# Their `forward`, which is left out with the head, turns ImageNet's normalisation into -1 to 1.
_RESCALE_THEIR_INPUT = ("googlenet", "inception_v3")


class Expected(NamedTuple):
    """The images that a backbone's weights were trained on."""

    side: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


def describe(backbone: str) -> Expected:
    """From the library's own records, with no download."""
    library, name = _look_up(backbone)
    if library == "timm":
        from timm.models import PretrainedCfg, get_pretrained_cfg

        found = get_pretrained_cfg(name) or PretrainedCfg()
        return Expected(max(found.input_size[1:]), found.mean, found.std)
    from torchvision import models

    transform = models.get_model_weights(name).DEFAULT.transforms()
    if name in _RESCALE_THEIR_INPUT:
        return Expected(transform.crop_size[0], (0.5,) * 3, (0.5,) * 3)
    return Expected(transform.crop_size[0], tuple(transform.mean), tuple(transform.std))


def has_batch_norm(backbone: str) -> bool:
    network = _create(backbone, (describe(backbone).side,) * 2, pretrained=False)
    return any(isinstance(module, nn.BatchNorm2d) for module in network.modules())


class Backbone(nn.Module):
    """The last feature map of "torchvision/NAME" or "timm/NAME", for images from 0 to 1.

    With two `stages`, the one before the last is pooled to its size, and adds its channels.
    """

    mean: Tensor
    std: Tensor
    updates_statistics = False
    stages = 1

    def __init__(
        self, name: str, image_shape: ImageShape, updates_statistics: bool = False, stages: int = 1
    ) -> None:
        super().__init__()
        self.name = name
        self.image_size = image_shape[1:]
        self.stages = stages
        self.network = _create(name, self.image_size, pretrained=False, stages=stages)
        self.updates_statistics = updates_statistics
        expected = describe(name)
        self.register_buffer("mean", torch.tensor(expected.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(expected.std).view(3, 1, 1))
        try:
            with torch.no_grad():
                _, channels, height, width = self.eval()(torch.zeros(1, *image_shape)).shape
        except (RuntimeError, ValueError, AssertionError) as error:
            size = "×".join(map(str, self.image_size))
            raise UsageError(f"backbone {name} gives no feature map for {size} images: {error}") from error
        self.output_shape: ImageShape = (channels, height, width)

    def train(self, mode: bool = True) -> "Backbone":
        """Unless the weights learn fast enough to follow, new BatchNorm statistics spoil the features."""
        return super().train(mode and self.updates_statistics)

    def load_pretrained(self) -> None:
        self._check_patches()
        try:
            pretrained = _create(self.name, self.image_size, pretrained=True, stages=self.stages)
        except (OSError, RuntimeError) as error:
            raise UsageError(f"could not fetch the weights of {self.name}: {error}") from error
        self.network.load_state_dict(pretrained.state_dict())

    def forward(self, images: Tensor) -> Tensor:
        found = self.network((images - self.mean) / self.std)  # grey broadcasts to three channels
        maps = found if isinstance(found, list) else [found]
        if getattr(self.network, "output_fmt", None) == "NHWC":
            maps = [stage.permute(0, 3, 1, 2) for stage in maps]
        features = maps[-1]
        if self.stages > 1:
            features = torch.cat([features, _pool_to(maps[-2], features.shape[2:])], dim=1)
        window = [-(-side // _MAX_FEATURE_SIDE) for side in features.shape[2:]]
        return functional.avg_pool2d(features, window) if max(window) > 1 else features

    def _check_patches(self) -> None:
        for module in self.network.modules():
            patch = getattr(module, "patch_size", None) if hasattr(module, "proj") else None
            if isinstance(patch, tuple) and any(side % patch[0] for side in self.image_size):
                raise UsageError(
                    f"{self.name} cuts images into patches of {patch[0]} pixels, and would miss their edge; "
                    f"give --image-size a multiple of {patch[0]}"
                )
            if patch:
                return


def _pool_to(features: Tensor, size: torch.Size) -> Tensor:
    """By equal windows, since adaptive pooling's gradient is not repeatable on a GPU."""
    sides = list(zip(features.shape[2:], size, strict=True))
    window = [side - (wanted - 1) * (side // wanted) for side, wanted in sides]
    return functional.avg_pool2d(features, window, [side // wanted for side, wanted in sides])


def _create(backbone: str, image_size: tuple[int, int], pretrained: bool, stages: int = 1) -> nn.Module:
    library, name = _look_up(backbone)
    if library == "timm":
        return _timm_features(name, image_size, pretrained, stages)
    if stages > 1:
        raise UsageError(f"backbone_stages=2 needs a timm backbone, not {backbone}")
    return _torchvision_features(name, pretrained)


def _look_up(backbone: str) -> tuple[str, str]:
    """The library and the name in it, if there is such a model."""
    library, _, name = backbone.partition("/")
    if library == "timm":
        try:
            import timm
        except ImportError as error:
            raise UsageError("a timm backbone needs the timm package: pip install timm") from error
        if not timm.is_model(name):
            raise UsageError(f"timm has no model {name!r}")
        try:
            timm.models.get_pretrained_cfg(name)
        except RuntimeError as error:
            raise UsageError(f"timm has no weights {name!r}") from error
    elif library == "torchvision":
        from torchvision import models

        if name not in models.list_models(models):
            raise UsageError(f"torchvision has no classification model {name!r}")
    else:
        raise UsageError(f"name a backbone as timm/NAME or torchvision/NAME, not {backbone!r}")
    return library, name


def _timm_features(name: str, image_size: tuple[int, int], pretrained: bool, stages: int) -> nn.Module:
    import timm

    last = tuple(range(-stages, 0))
    options: dict[str, Any] = {"pretrained": pretrained, "features_only": True, "out_indices": last}
    try:
        try:
            return timm.create_model(name, img_size=image_size, **options)
        except TypeError:  # only transformers take the image size
            return timm.create_model(name, **options)
    except RuntimeError as error:
        raise UsageError(f"timm cannot make {name!r} a backbone: {error}") from error


def _torchvision_features(name: str, pretrained: bool) -> nn.Module:
    from torchvision import models

    options = {"init_weights": False} if name in _RESCALE_THEIR_INPUT else {}
    network = models.get_model(name, weights="DEFAULT" if pretrained else None, **options)
    if isinstance(network, models.SwinTransformer | models.VisionTransformer | models.MaxVit):
        raise UsageError(f"torchvision's {name} is not convolutional; take transformers from timm")
    if hasattr(network, "features"):
        return network.features
    head = ("avgpool", "dropout", "fc", "classifier", "aux1", "aux2", "AuxLogits")
    return nn.Sequential(*(child for key, child in network.named_children() if key not in head))
