"""Score images with a model, and sum the scores up as metrics."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from hcapsnet.data import ImageShape, Split
from hcapsnet.decoding import chosen_scores, decode_argmax, decode_path
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.hierarchy.probabilities import class_probabilities
from hcapsnet.metrics import hierarchical_metrics, judge, leaf_metrics, level_metrics
from hcapsnet.models.base import Model, Output

_LEVEL_KEYS = ("accuracy", "precision", "recall", "f1")
_PIXELS_AT_ONCE = 2**17
_MINIMUM_PROBABILITIES = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


def inference_batch_size(image_shape: ImageShape) -> int:
    return min(256, max(8, _PIXELS_AT_ONCE // (image_shape[1] * image_shape[2])))


def score_batches(model: Model, batches: Iterable[Tensor]) -> list[Tensor]:
    """Each level's float32 scores [N, K] on the CPU, for batches of pixels [n, C, H, W] from 0 to 255."""
    device = model.level_weights.device
    empty = [torch.empty(0, size, device=device) for size in model.hierarchy.sizes]
    found = [apply_model(model, pixels).scores for pixels in batches]
    return [torch.cat(level).float().cpu() for level in zip(empty, *found, strict=True)]


@torch.no_grad()
def apply_model(model: Model, pixels: Tensor) -> Output:
    images = model.standardise(pixels.to(model.level_weights.device))
    return model.eval()(images.contiguous(memory_format=torch.channels_last))


def score_split(model: Model, split: Split, indices: Tensor | None = None) -> list[Tensor]:
    indices = torch.arange(len(split)) if indices is None else indices
    chunks = indices.split(inference_batch_size(model.image_shape)) if len(indices) else ()
    return score_batches(model, (batch.images for batch in split.batches(chunks)))


def summarise(
    hierarchy: Hierarchy, scores: Sequence[Tensor], labels: Tensor, temperature: float | None = None
) -> dict[str, Any]:
    """The metrics of both decodings, in the form that metrics.json holds them."""
    decodings: dict[str, Any] = {}
    paths = decode_path(hierarchy, scores)
    for name, predicted in (("argmax", decode_argmax(scores)), ("path", paths)):
        levels = {
            level: {key: getattr(found, key) for key in _LEVEL_KEYS} | {"images": int(found.support.sum())}
            for level, found in level_metrics(hierarchy, labels, predicted).items()
        }
        decodings[name] = {
            "levels": levels,
            "hierarchical": hierarchical_metrics(hierarchy, labels, predicted),
        }
    accuracy = {level: found["accuracy"] for level, found in decodings["argmax"]["levels"].items()}
    return {
        "images": len(labels),
        "accuracy": accuracy,
        "decodings": decodings,
        "leaves": leaf_metrics(hierarchy, labels, paths),
        "thresholds": _thresholds(hierarchy, scores, labels, paths, temperature) if temperature else None,
    }


def _thresholds(
    hierarchy: Hierarchy, scores: Sequence[Tensor], labels: Tensor, paths: Tensor, temperature: float
) -> list[dict[str, Any]]:
    """For each minimum probability and level, the share of images answered, and the accuracy on those."""
    likely = chosen_scores(class_probabilities(hierarchy, scores, temperature), paths)
    labelled, right = judge(hierarchy, labels, paths)

    def shares(part: Tensor, whole: Tensor) -> dict[str, float | None]:
        counts = zip(
            hierarchy.level_names, (part & whole).sum(0).tolist(), whole.sum(0).tolist(), strict=True
        )
        return {level: some / total if total else None for level, some, total in counts}

    return [
        {
            "min_probability": minimum,
            "answered": shares(likely >= minimum, labelled),
            "accuracy": shares(right, labelled & (likely >= minimum)),
        }
        for minimum in _MINIMUM_PROBABILITIES
    ]
