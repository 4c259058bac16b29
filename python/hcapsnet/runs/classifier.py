"""A trained model, loaded from its run folder and ready to predict."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from hcapsnet.data import Split
from hcapsnet.data.record import ImageRecord, is_among
from hcapsnet.decoding import chosen_scores, decode_argmax, decode_best_paths, decode_path, stop_when_unsure
from hcapsnet.errors import UsageError
from hcapsnet.hierarchy import MISSING, Hierarchy
from hcapsnet.hierarchy.probabilities import class_probabilities
from hcapsnet.models.base import Model
from hcapsnet.runs import upgrade
from hcapsnet.runs.config import RunConfig
from hcapsnet.runs.devices import check_backend, choose_device
from hcapsnet.runs.evaluation import apply_model, score_batches, score_split, summarise
from hcapsnet.runs.folder import CHECKPOINT, RunFolder
from hcapsnet.runs.held_out import find_test_images, recall
from hcapsnet.runs.inputs import Images, list_images, pixel_batches


@dataclass(frozen=True)
class Prediction:
    """One image's class and score on each level, by level name. Levels with no answer are left out."""

    classes: dict[str, str]
    scores: dict[str, float]
    probabilities: dict[str, float] | None = None  # None if the run had no validation images
    file: Path | None = field(default=None, compare=False)  # None unless the image was given by name


@dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """Images are files, folders, open files, bytes, PIL images or uint8 arrays [H, W, C], one or several.

    They may also be uint8 pixels [N, C, H, W] of the size `config.image_shape`.
    """

    model: Model
    config: RunConfig
    temperature: float | None = None  # of the probabilities, fitted to the validation images

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, config=upgrade.pickled_config(state["config"]))

    def __repr__(self) -> str:
        return f"Classifier({self.config.model}, {self.hierarchy})"

    @property
    def hierarchy(self) -> Hierarchy:
        return self.config.hierarchy

    def scores(self, images: Images) -> list[Tensor]:
        """For each level, every class's score from 0 to 1: float32 [N, K] on the CPU."""
        shape = self.config.image_shape
        return score_batches(
            self.model, pixel_batches(list_images(images, shape), shape, self.config.data.pixel_range)
        )

    def probabilities(self, images: Images) -> list[Tensor]:
        """As `scores`, but calibrated, and a class has the sum of its leaves."""
        temperature = self._calibrated()
        return class_probabilities(self.hierarchy, self.scores(images), temperature)

    def capsules(self, images: Images) -> list[Tensor]:
        """For each level that has capsules, float32 [N, K, E] on the CPU."""
        shape = self.config.image_shape
        batches = pixel_batches(list_images(images, shape), shape, self.config.data.pixel_range)
        found = [apply_model(self.model, pixels).capsules for pixels in batches]
        if not all(found):
            raise UsageError(f"this {self.config.model} has no capsules")
        return [torch.cat(level).float().cpu() for level in zip(*found, strict=True)]

    def predict(
        self,
        images: Images,
        *,
        decoding: Literal["path", "argmax"] = "path",
        min_score: float | None = None,
        min_probability: float | None = None,
    ) -> list[Prediction]:
        """The best valid path for each image, cut after the deepest class that reaches the minimum."""
        if decoding not in ("path", "argmax"):
            raise UsageError(f"decoding must be 'path' or 'argmax', not {decoding!r}")
        for name, minimum in (("score", min_score), ("probability", min_probability)):
            if minimum is not None and not 0 <= minimum <= 1:
                raise UsageError(f"the minimum {name} must be between 0 and 1, not {minimum}")
        if min_probability is not None:
            self._calibrated()
        scores, probabilities, files = self._look_at(images)
        predicted = decode_path(self.hierarchy, scores) if decoding == "path" else decode_argmax(scores)
        for values, minimum in ((scores, min_score), (probabilities, min_probability)):
            if values and minimum is not None:
                predicted = stop_when_unsure(values, predicted, minimum)
        return self._describe(predicted, scores, probabilities, files)

    def best_paths(self, images: Images, k: int) -> list[list[Prediction]]:
        """For each image, the paths to its k best leaves. The first is `predict`'s."""
        if k < 1:
            raise UsageError(f"the number of paths must be at least 1, not {k}")
        scores, probabilities, files = self._look_at(images)
        ranks = [
            self._describe(predicted, scores, probabilities, files)
            for predicted in decode_best_paths(self.hierarchy, scores, k)
        ]
        return [list(paths) for paths in zip(*ranks, strict=True)]

    @property
    def image_record(self) -> ImageRecord:
        """The digests of the images that the run was trained, validated and tested on."""
        return recall(self.config)

    def test_split(
        self,
        data: str | os.PathLike[str] | None = None,
        *,
        moved: bool = False,
        allow_seen: bool = False,
        **options: Any,
    ) -> tuple[Split, tuple[str, ...]]:
        """The run's own test images, or those of `data`, and lines that name what was left out.

        Other data gives its test split, or all its images if it has none. `moved` says that `data` is the
        run's own in a new place. Images that the run was trained or validated on are left out, unless
        `allow_seen`. `options` are fields of `DataOptions`.
        """
        return find_test_images(self.config, data, options, moved=moved, allow_seen=allow_seen)

    def evaluate(self, data: str | os.PathLike[str] | None = None, **options: Any) -> dict[str, Any]:
        """The metrics on `test_split(data, **options)`, in the form of metrics.json."""
        split, skipped = self.test_split(data, **options)
        metrics = summarise(self.hierarchy, score_split(self.model, split), split.labels, self.temperature)
        record = self.config.data.images
        seen = int(is_among(split.digests, record.seen()).sum()) if isinstance(record, ImageRecord) else None
        return {**metrics, "backend": self.model.routing_path(), "skipped": list(skipped), "seen": seen}

    def _calibrated(self) -> float:
        if self.temperature is None:
            raise UsageError(
                "this run's probabilities are not calibrated; a new run with validation images "
                "(--val-fraction 0.1) has them"
            )
        return self.temperature

    def _look_at(self, images: Images) -> tuple[list[Tensor], list[Tensor] | None, list[Path | None]]:
        """The scores, the probabilities if there are any, and each image's file."""
        shape = self.config.image_shape
        listed = list_images(images, shape)
        scores = score_batches(self.model, pixel_batches(listed, shape, self.config.data.pixel_range))
        probabilities = (
            class_probabilities(self.hierarchy, scores, self.temperature) if self.temperature else None
        )
        return scores, probabilities, [image if isinstance(image, Path) else None for image in listed]

    def _describe(
        self,
        predicted: Tensor,
        scores: Sequence[Tensor],
        probabilities: Sequence[Tensor] | None,
        files: Sequence[Path | None],
    ) -> list[Prediction]:
        rows = predicted.tolist()

        def by_level(values: Sequence[Sequence[Any]]) -> list[Any]:
            return [
                {
                    name: value
                    for name, value, index in zip(self.hierarchy.level_names, *pair, strict=True)
                    if index != MISSING
                }
                for pair in zip(values, rows, strict=True)
            ]

        names = [
            [level[index] for level, index in zip(self.hierarchy.classes, row, strict=True)] for row in rows
        ]
        likely = (
            by_level(chosen_scores(probabilities, predicted).tolist())
            if probabilities
            else [None] * len(rows)
        )
        return list(
            map(
                Prediction,
                by_level(names),
                by_level(chosen_scores(scores, predicted).tolist()),
                likely,
                files,
            )
        )


def load(
    run: str | os.PathLike[str], device: str | torch.device | None = None, *, backend: str = "auto"
) -> Classifier:
    """Load the weights that a run kept. It needs no dataset or network, and runs no code from the file."""
    device = choose_device(device)
    check_backend(device, backend)
    folder = RunFolder(run)
    config, stored = folder.read_checkpoint()
    model = config.build_model(device, backend)
    kept = stored["kept"]
    try:
        model.load_state_dict(kept.get("model") or stored["model"])
    except (KeyError, RuntimeError) as error:
        raise UsageError(f"the weights in {folder.path / CHECKPOINT} do not fit its configuration") from error
    return Classifier(model.eval(), config, kept.get("temperature"))
