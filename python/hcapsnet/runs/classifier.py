"""A trained model, loaded from its run folder and ready to predict."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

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
from hcapsnet.runs.held_out import find_test_images
from hcapsnet.runs.inputs import Images, list_images, pixel_batches


@dataclass(frozen=True)
class Prediction:
    """One image's class and score on each level, by level name. Levels with no answer are left out."""

    classes: dict[str, str]
    scores: dict[str, float]
    probabilities: dict[str, float] | None = None  # None if the run had no validation images
    file: Path | None = field(default=None, compare=False)  # None unless the image was given by name


class _Scored(NamedTuple):
    hierarchy: Hierarchy  # with only the paths that may be answered
    scores: list[Tensor]
    probabilities: list[Tensor]  # empty if the run is not calibrated
    files: list[Path | None]

    def describe(self, predicted: Tensor) -> list[Prediction]:
        """The answers that the class indices `predicted` [N, levels] stand for."""
        scores = chosen_scores(self.scores, predicted).tolist()
        likely = chosen_scores(self.probabilities, predicted).tolist() if self.probabilities else None
        answers = []
        for image, row in enumerate(predicted.tolist()):
            levels = {name: n for n, name in enumerate(self.hierarchy.level_names) if row[n] != MISSING}
            answers.append(
                Prediction(
                    {name: self.hierarchy.classes[n][row[n]] for name, n in levels.items()},
                    {name: scores[image][n] for name, n in levels.items()},
                    {name: likely[image][n] for name, n in levels.items()} if likely else None,
                    self.files[image],
                )
            )
        return answers


@dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """A trained model, as `hcapsnet.load` returns it.

    Its methods take `images` as files, folders, open files, bytes, PIL images or uint8 arrays [H, W, C], one
    or several. They also take uint8 pixels [N, C, H, W] of the size `config.image_shape`.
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
        return score_batches(self.model, self._batches(images))

    def probabilities(self, images: Images) -> list[Tensor]:
        """As `scores`, but calibrated on the validation images, and a class has the sum of its leaves."""
        temperature = self._calibrated()
        return class_probabilities(self.hierarchy, self.scores(images), temperature)

    def capsules(self, images: Images) -> list[Tensor]:
        """For each level that has capsules, float32 [N, K, E] on the CPU."""
        found = [apply_model(self.model, pixels).capsules for pixels in self._batches(images)]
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
        only: str | None = None,
    ) -> list[Prediction]:
        """Classify images.

        Args:
            decoding: "path" takes the best valid path, and "argmax" each level's best class on its own.
            min_score, min_probability: cut each answer after the deepest class that reaches this value.
            only: a class that all the images are known to belong to. The answers lie within its branch,
                and their probabilities are conditional on it.

        Returns:
            A `Prediction` for each image, in order.
        """
        if decoding not in ("path", "argmax"):
            raise UsageError(f"decoding must be 'path' or 'argmax', not {decoding!r}")
        if only is not None and decoding == "argmax":
            raise UsageError("--only chooses among whole paths, so it cannot go with --decoding argmax")
        for name, minimum in (("score", min_score), ("probability", min_probability)):
            if minimum is not None and not 0 <= minimum <= 1:
                raise UsageError(f"the minimum {name} must be between 0 and 1, not {minimum}")
        if min_probability is not None:
            self._calibrated()
        found = self._score(images, only)
        predicted = (
            decode_path(found.hierarchy, found.scores) if decoding == "path" else decode_argmax(found.scores)
        )
        for values, minimum in ((found.scores, min_score), (found.probabilities, min_probability)):
            if minimum is not None:
                predicted = stop_when_unsure(values, predicted, minimum)
        return found.describe(predicted)

    def best_paths(self, images: Images, k: int, *, only: str | None = None) -> list[list[Prediction]]:
        """For each image, the paths to its k best leaves. The first is `predict`'s, and so is `only`."""
        if k < 1:
            raise UsageError(f"the number of paths must be at least 1, not {k}")
        found = self._score(images, only)
        ranks = map(found.describe, decode_best_paths(found.hierarchy, found.scores, k))
        return [list(paths) for paths in zip(*ranks, strict=True)]

    @property
    def image_record(self) -> ImageRecord:
        """The digests of the images that the run was trained, validated and tested on."""
        return upgrade.image_record(self.config)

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

    def _batches(self, images: Images) -> Iterator[Tensor]:
        shape = self.config.image_shape
        return pixel_batches(list_images(images, shape), shape, self.config.data.options)

    def _score(self, images: Images, only: str | None) -> _Scored:
        hierarchy = self.hierarchy if only is None else self.hierarchy.within(only)
        listed = list_images(images, self.config.image_shape)
        scores = self.scores(listed)
        probabilities = class_probabilities(hierarchy, scores, self.temperature) if self.temperature else []
        files = [image if isinstance(image, Path) else None for image in listed]
        return _Scored(hierarchy, scores, probabilities, files)


def load(
    run: str | os.PathLike[str], device: str | torch.device | None = None, *, backend: str = "auto"
) -> Classifier:
    """Load the weights that a run kept. It needs no dataset or network, and runs no code from the file.

    Args:
        run: a run folder, or its checkpoint.pt.
        device: by default a GPU, if there is one.
        backend: the routing's code: "auto", "native" or "reference".

    Returns:
        A classifier, for use as in `load("runs/photos").predict("photo.jpg")`.
    """
    device = choose_device(device)
    check_backend(device, backend)
    folder = RunFolder(run)
    config, stored = folder.read_checkpoint()
    model = config.build_model(device, backend)
    kept = stored["kept"]
    try:
        model.load_state_dict(kept.get("model") or stored["model"])
    except (KeyError, RuntimeError, TypeError) as error:
        raise UsageError(f"the weights in {folder.path / CHECKPOINT} do not fit its configuration") from error
    return Classifier(model.eval(), config, kept.get("temperature"))
