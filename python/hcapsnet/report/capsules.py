"""What the capsules hold: reconstructions, sweeps of single dimensions, and couplings over the image."""

from typing import NamedTuple

import torch
from torch import Tensor

from hcapsnet.data import Split
from hcapsnet.hierarchy import MISSING
from hcapsnet.models.base import Model
from hcapsnet.report.pictures import heat_over, picture, strip

SWEEP_OFFSETS = tuple(step / 20 for step in range(-5, 6))  # those of Sabour, Frosst and Hinton
_SWEEP_SIDE = 48
_EXAMPLES = 10
# Below these a picture shows nothing, and is left out.
_LEAST_VARIANCE_EXPLAINED = 0.1  # by the reconstructions, of that between the images
_LEAST_SWEEP_CHANGE = 8 / 255  # of any pixel
_LEAST_COUPLING_RANGE = 0.05  # as a share of the map's greatest value


class Tile(NamedTuple):
    """A small picture and the text below it."""

    picture: str
    caption: str
    note: str = ""


class CapsuleViews:
    """Views of a few test images, spread over the classes, through the predicted classes' capsules."""

    @torch.no_grad()
    def __init__(self, model: Model, split: Split, predicted: Tensor) -> None:
        self.model = model
        chosen = _examples(split.labels)
        self.pixels = split.images(chosen)
        self.originals = [
            Tile(
                picture(pixels),
                model.hierarchy.names_of(split.labels[index].tolist())[-1],
                split.names[index],
            )
            for pixels, index in zip(self.pixels, chosen, strict=True)
        ]
        self.images = model.standardise(self.pixels.to(model.level_weights.device))
        self.capsules = model(self.images).capsules
        # A model with capsules on only some levels has them on the finest.
        self.levels = list(range(predicted.shape[1] - len(self.capsules), predicted.shape[1]))
        self.predicted = predicted[chosen][:, self.levels]
        self.masks = [
            (classes[:, None] == torch.arange(level.shape[1])).to(level)
            for level, classes in zip(self.capsules, self.predicted.T, strict=True)
        ]

    @torch.no_grad()
    def reconstructions(self) -> list[list[Tile]]:
        """Each image beside its reconstruction; empty unless a decoder draws better than the mean image."""
        if (drawn := self.model.reconstruct(self.capsules, self.masks)) is None:
            return []
        images = self.pixels.to(drawn) / 255
        variance = images.var(dim=0, correction=0).mean()
        if (drawn - images).square().mean() > (1 - _LEAST_VARIANCE_EXPLAINED) * variance:
            return []
        return [
            [tile, Tile(picture(image), "reconstructed")]
            for tile, image in zip(self.originals, drawn, strict=True)
        ]

    @torch.no_grad()
    def sweeps(self) -> dict[tuple[str, str], list[str]]:
        """By level and class, a strip of one image's reconstructions for each dimension of its capsule."""
        example = int((self.predicted != MISSING).sum(dim=1).argmax())
        capsules = [level[[example] * len(SWEEP_OFFSETS)] for level in self.capsules]
        masks = [mask[[example] * len(SWEEP_OFFSETS)] for mask in self.masks]
        sweeps = {}
        for position, index in enumerate(self.predicted[example].tolist()):
            if index == MISSING:
                break
            strips, change = [], 0.0
            for dimension in range(capsules[position].shape[2]):
                moved = [level.clone() for level in capsules]
                moved[position][:, index, dimension] += moved[position].new_tensor(SWEEP_OFFSETS)
                if (drawn := self.model.reconstruct(moved, masks)) is None:
                    return {}
                strips.append(strip(drawn, _SWEEP_SIDE))
                change = max(change, float((drawn[-1] - drawn[0]).abs().max()))
            if change >= _LEAST_SWEEP_CHANGE:
                sweeps[self._names(self.levels[position], index)] = strips
        return sweeps

    @torch.no_grad()
    def couplings(self) -> list[list[Tile]]:
        """Each image beside its maps; empty if the capsules have no places, or all places couple alike."""
        maps, rows = self.model.coupling_maps(self.images), [[tile] for tile in self.originals]
        for level, classes, by_class in zip(self.levels, self.predicted.T.tolist(), maps, strict=False):
            for row, pixels, index, heats in zip(rows, self.pixels, classes, by_class.float(), strict=True):
                heat = heats[index]
                if index != MISSING and heat.min() < (1 - _LEAST_COUPLING_RANGE) * heat.max():
                    extremes = f"{heat.min():.3g} to {heat.max():.3g}"
                    row.append(Tile(heat_over(pixels, heat), self._names(level, index)[1], extremes))
        return [row for row in rows if len(row) > 1]

    def _names(self, level: int, index: int) -> tuple[str, str]:
        return self.model.hierarchy.level_names[level], self.model.hierarchy.classes[level][index]


def _examples(labels: Tensor) -> list[int]:
    """The first image of each class, then the second, and so on; never chosen by how well it does."""
    by_class: dict[tuple[int, ...], list[int]] = {}
    for index, row in enumerate(labels.tolist()):
        by_class.setdefault(tuple(row), []).append(index)
    classes = [members for _, members in sorted(by_class.items())]
    spread = classes[:: max(1, len(classes) // _EXAMPLES)]
    return [members[turn] for turn in range(_EXAMPLES) for members in spread if turn < len(members)][
        :_EXAMPLES
    ]
