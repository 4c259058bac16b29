"""Stacks of convolutions written as text, such as "C32 C64 P C512k7s3", fitted to any image size.

`Cn` is a 3×3 convolution with n filters, ReLU and BatchNorm; `kN` and `sN` set its kernel and stride.
With a final `p` it is max-pooled before the ReLU and BatchNorm, which then have a quarter of the work.
`Rn` is two such convolutions with a residual link around them. `P` is a 2×2 max-pool.
"""

import re
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor, nn

from hcapsnet.errors import UsageError
from hcapsnet.models.base import Shape

Network = TypeVar("Network", bound=nn.Module)

_LAYER = re.compile(
    r"P|R(?P<residual>[1-9]\d*)|C(?P<filters>[1-9]\d*)(?:k(?P<k>[1-9]))?(?:s(?P<s>[1-9]))?(?P<pooled>p)?"
)
# Channel counts stay multiples of this, so that they split into primary capsules and suit tensor cores.
_CHANNEL_MULTIPLE = 8


def scale_width(channels: int, width: float) -> int:
    return max(1, round(channels * width / _CHANNEL_MULTIPLE)) * _CHANNEL_MULTIPLE


def halvings(shape: Shape, max_side: int) -> int:
    """How often an image must be halved for its longer side to be at most `max_side`."""
    side, count = max(shape[1:]), 0
    while side > max_side:
        side, count = (side + 1) // 2, count + 1
    return count


def stem(shape: Shape, max_side: int) -> str:
    """Strided convolutions that shrink an image to `max_side`, so that the weights stop growing with it."""
    return "C32s2 " * halvings(shape, max_side)


def keras_initialise(network: Network) -> Network:
    """Glorot-uniform weights and zero biases, which the published models were trained from."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return network


def _max_pool(shape: Shape) -> tuple[nn.Module, Shape]:
    window = (min(2, shape[1]), min(2, shape[2]))
    return nn.MaxPool2d(window), (shape[0], shape[1] // window[0], shape[2] // window[1])


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.shortcut = shortcut

    def forward(self, features: Tensor) -> Tensor:
        return self.shortcut(features) + self.body(features)


@dataclass(frozen=True)
class StackBuilder:
    width: float = 1.0
    batch_norm_momentum: float = 0.01
    padded: bool = True

    def build(self, layout: str, shape: Shape) -> tuple[nn.Sequential, Shape]:
        """The layers of `layout` for inputs of `shape`, and the shape of their output."""
        layers: list[nn.Module] = []
        layer: nn.Module
        for word in layout.split():
            match = _LAYER.fullmatch(word)
            if match is None:
                raise UsageError(f"{word!r} in {layout!r} is not a layer; write, say, C64, C64k7s3, R64 or P")
            if match["filters"]:
                filters = scale_width(int(match["filters"]), self.width)
                kernel, stride = int(match["k"] or 3), int(match["s"] or 1)
                layer, shape = self._convolution(shape, filters, kernel, stride, self.padded)
                if match["pooled"]:
                    pool, shape = _max_pool(shape)
                    layer.insert(1, pool)
            elif match["residual"]:
                layer, shape = self._residual(shape, scale_width(int(match["residual"]), self.width))
            else:
                layer, shape = _max_pool(shape)
            layers.append(layer)
        return keras_initialise(nn.Sequential(*layers)), shape

    def _convolution(
        self, shape: Shape, filters: int, kernel: int, stride: int, padded: bool
    ) -> tuple[nn.Sequential, Shape]:
        channels, height, width = shape
        padding = kernel // 2 if padded or min(height, width) < kernel else 0
        block = nn.Sequential(
            nn.Conv2d(channels, filters, kernel, stride, padding),
            nn.ReLU(inplace=True),
            nn.BatchNorm2d(filters, eps=1e-3, momentum=self.batch_norm_momentum),
        )
        height, width = ((side + 2 * padding - kernel) // stride + 1 for side in (height, width))
        return block, (filters, height, width)

    def _residual(self, shape: Shape, filters: int) -> tuple[nn.Module, Shape]:
        first, inner = self._convolution(shape, filters, 3, 1, padded=True)
        second, _ = self._convolution(inner, filters, 3, 1, padded=True)
        shortcut = nn.Identity() if shape[0] == filters else nn.Conv2d(shape[0], filters, 1, bias=False)
        return Residual(nn.Sequential(first, second), shortcut), inner
