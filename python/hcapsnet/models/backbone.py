"""A pretrained torchvision or timm network as H-CapsNet's shared encoder."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from hcapsnet.errors import UsageError
from hcapsnet.models.base import Shape
from hcapsnet.models.hcapsnet_presets import Architecture
from hcapsnet.models.pretrained import create_network, patch_size

# Larger feature maps are pooled, which bounds the number of primary capsules.
_MAX_FEATURE_SIDE = 16


class Backbone(nn.Module):
    """Turns images [B, C, H, W] from 0 to 1 into features [B, *output_shape].

    A head that only pools gets the vector that the pretrained classifier saw, as a map of one pixel. Other
    heads get the network's final feature map. With two `backbone_stages`, the stage before the last is pooled
    to the same size, and adds its channels.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, image_shape: Shape, options: Architecture) -> None:
        super().__init__()
        self.name, self.image_size, self.stages = (
            str(options.backbone),
            image_shape[1:],
            options.backbone_stages,
        )
        self.from_timm, self.is_final = self.name.startswith("timm/"), options.backbone_features == "final"
        self.as_vector = self.is_final and options.head != "places" and not any(options.branches)
        self.updates_statistics = options.backbone_rate > 0 and options.backbone_statistics == "updated"
        self.creation: dict[str, object] = {"img_size": self.image_size}
        if not (self.as_vector or (self.is_final and self.from_timm)):
            self.creation |= {"features_only": True, "out_indices": tuple(range(-self.stages, 0))}
        self.network = create_network(self.name, options.backbone_config, weights=False, **self.creation)
        self.requires_grad_(options.backbone_rate > 0)
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.network.pretrained_cfg[key]).view(-1, 1, 1))
        patch = patch_size(self.network)
        if self.is_final and any(side % patch for side in self.image_size):
            raise UsageError(
                f"{self.name} cuts images into patches of {patch} pixels, and would miss their edge; "
                f"give --image-size a multiple of {patch}"
            )
        try:
            with torch.no_grad():
                _, channels, height, width = self.eval()(torch.zeros(1, *image_shape)).shape
        except (RuntimeError, ValueError, AssertionError, AttributeError) as error:
            size = "×".join(map(str, self.image_size))
            raise UsageError(
                f"backbone {self.name} gives no such features for {size} images: {error}"
            ) from error
        self.output_shape: Shape = (channels, height, width)

    def train(self, mode: bool = True) -> "Backbone":
        """Unless the weights learn fast enough to follow, new BatchNorm statistics spoil the features."""
        return super().train(mode and self.updates_statistics)

    def load_pretrained(self) -> None:
        """Take the pretrained weights, downloading them if they are not in the library's cache."""
        try:
            pretrained = create_network(self.name, None, weights=True, **self.creation)
        except Exception as error:  # downloads and damaged files raise many types
            cause = " ".join(str(error).split())
            raise UsageError(f"could not fetch the weights of {self.name}: {cause}") from error
        self.network.load_state_dict(pretrained.state_dict())

    def forward(self, images: Tensor) -> Tensor:
        found = self._stages((images - self.mean) / self.std)  # grey broadcasts to three channels
        features = self._as_map(found[-1])
        if self.stages > 1:
            features = torch.cat([features, _pool_to(self._as_map(found[-2]), features.shape[2:])], dim=1)
        window = [-(-side // _MAX_FEATURE_SIDE) for side in features.shape[2:]]
        return functional.avg_pool2d(features, window) if max(window) > 1 else features

    def _stages(self, images: Tensor) -> list[Tensor]:
        network = self.network
        if not (self.is_final and self.from_timm):
            found = network(images)
            # torchvision's DenseNet keeps its last ReLU outside of its `features`.
            found = found.relu() if self.is_final and "densenet" in self.name else found
            return found if isinstance(found, list) else [found]
        last, earlier = (
            network.forward_intermediates(images, indices=2)
            if self.stages > 1
            else (network.forward_features(images), [])
        )
        return [*earlier[:1], network.forward_head(last, pre_logits=True) if self.as_vector else last]

    def _as_map(self, features: Tensor) -> Tensor:
        """[B, C, h, w] from a vector, a sequence of tokens or a map."""
        if features.dim() == 2:
            return features[..., None, None]
        if features.dim() == 3:
            tokens = features[:, getattr(self.network, "num_prefix_tokens", 0) :]
            rows = round(math.sqrt(tokens.shape[1] * self.image_size[0] / self.image_size[1]))
            return tokens.unflatten(1, (rows, -1)).permute(0, 3, 1, 2)
        is_channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        return features.permute(0, 3, 1, 2) if is_channels_last else features


def _pool_to(features: Tensor, size: torch.Size) -> Tensor:
    """By equal windows, since adaptive pooling's gradient is not repeatable on a GPU."""
    sides = list(zip(features.shape[2:], size, strict=True))
    window = [side - (wanted - 1) * (side // wanted) for side, wanted in sides]
    return functional.avg_pool2d(features, window, [side // wanted for side, wanted in sides])
