"""MixUp, crops, shifts, flips and random erasing, on whole batches.

The random numbers of an epoch are drawn on the host beforehand, one row of "draws" for each sample. Applying
them is then plain tensor arithmetic, which a CUDA graph can replay and a resumed run can repeat.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hcapsnet.models.base import Target
from hcapsnet.recipe import Recipe

# The columns of a row of draws. The erased box spans rows TOP to BOTTOM and columns LEFT to RIGHT.
MIX, SHIFT_ROWS, SHIFT_COLUMNS, FLIP, TOP, BOTTOM, LEFT, RIGHT = range(8)
# The crop's width and height as shares of the image's, and its centre on a scale of -1 to 1.
CROP_SIZE, CROP_CENTRE = slice(8, 10), slice(10, 12)
DRAW_COLUMNS = 12
_CROP_STRETCH = 4 / 3
_ERASED_SIDE = (0.2, 0.6)


def draw(recipe: Recipe, samples: int, image_size: Sequence[int], rng: np.random.Generator) -> Tensor:
    size = np.array(image_size)
    draws = np.zeros((samples, DRAW_COLUMNS), np.float32)
    draws[:, MIX] = rng.beta(recipe.mixup, recipe.mixup, samples) if recipe.mixup else 1
    draws[:, [SHIFT_ROWS, SHIFT_COLUMNS]] = np.rint(rng.uniform(-1, 1, (samples, 2)) * recipe.shift * size)
    draws[:, FLIP] = recipe.flip & (rng.random(samples) < 0.5)
    box = np.rint(rng.uniform(*_ERASED_SIDE, (samples, 2)) * size) * (rng.random((samples, 1)) < recipe.erase)
    corner = np.floor(rng.random((samples, 2)) * (size - box + 1))
    draws[:, [TOP, LEFT]], draws[:, [BOTTOM, RIGHT]] = corner, corner + box
    side = np.sqrt(rng.uniform(recipe.crop, 1, (samples, 1)))
    stretch = _CROP_STRETCH ** (rng.uniform(-1, 1, (samples, 1)) * [0.5, -0.5])
    draws[:, CROP_SIZE] = np.minimum(side * stretch, 1)
    draws[:, CROP_CENTRE] = rng.uniform(-1, 1, (samples, 2)) * (1 - draws[:, CROP_SIZE])
    return torch.from_numpy(draws)


def augment_images(images: Tensor, draws: Tensor, recipe: Recipe) -> Tensor:
    """Augment standardised `images` [B, C, H, W]. The result is channels-last."""
    pixels = (_crop(images, draws) if recipe.crop < 1 else images).permute(0, 2, 3, 1)
    batch, height, width, _ = pixels.shape
    rows, columns = (torch.arange(side, device=images.device) for side in (height, width))
    whole = draws.long().unsqueeze(-1)
    if recipe.mixup:
        pixels = _mix(pixels, draws[:, MIX, None, None, None])
    if recipe.shift or recipe.flip:
        # Clamping the source fills from the edge.
        from_rows = (rows - whole[:, SHIFT_ROWS]).clamp(0, height - 1)
        from_columns = (columns - whole[:, SHIFT_COLUMNS]).clamp(0, width - 1)
        if recipe.flip:
            from_columns = torch.where(whole[:, FLIP] > 0, width - 1 - from_columns, from_columns)
        samples = torch.arange(batch, device=images.device)
        pixels = pixels[samples[:, None, None], from_rows[:, :, None], from_columns[:, None, :]]
    if recipe.erase:
        in_rows = (rows >= whole[:, TOP]) & (rows < whole[:, BOTTOM])
        in_columns = (columns >= whole[:, LEFT]) & (columns < whole[:, RIGHT])
        pixels = pixels.masked_fill(in_rows[:, :, None, None] & in_columns[:, None, :, None], 0.0)
    return pixels.contiguous().permute(0, 3, 1, 2)


def augment_targets(targets: Tensor, draws: Tensor, recipe: Recipe, sizes: Sequence[int]) -> list[Target]:
    """Mix rows of `targets`: every level's multi-hot classes, then whether each level is labelled."""
    if recipe.mixup:
        targets = _mix(targets, draws[:, MIX, None])
    *levels, known = targets.split([*sizes, len(sizes)], dim=1)
    if recipe.mixup:
        # Mixed with an unlabelled image, a label stays whole and counts for less.
        divisors = known.clamp(min=1e-6)
        levels = [classes / divisors[:, level, None] for level, classes in enumerate(levels)]
    return [Target(classes, known[:, level]) for level, classes in enumerate(levels)]


def _crop(images: Tensor, draws: Tensor) -> Tensor:
    """Each image's crop, scaled back to the image's size."""
    across, down = (
        (2 * torch.arange(side, device=images.device) + 1 - side) / side * size[:, None] + centre[:, None]
        for side, size, centre in zip(
            images.shape[:1:-1], draws[:, CROP_SIZE].T, draws[:, CROP_CENTRE].T, strict=True
        )
    )
    grid = torch.stack(torch.broadcast_tensors(across[:, None, :], down[:, :, None]), dim=-1)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _mix(batch: Tensor, share: Tensor) -> Tensor:
    """Batches are in random order already, so each sample's partner is the one before it."""
    return share * batch + (1 - share) * batch.roll(1, 0)
