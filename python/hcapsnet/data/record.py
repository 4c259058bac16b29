"""Know images by their content, whatever their files are called and wherever they lie.

An image has two digests: of its file, which outlasts a change of decoder or image size, and of the pixels
that the model gets, which outlasts a change of metadata or of lossless format. Either one identifies it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class ImageRecord:
    """The digests of a run's images, each int64 [N, 2]."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    earlier: np.ndarray  # seen by the run whose weights this one started from, or before it was resumed

    def seen(self) -> np.ndarray:
        """The images that had a say in the weights."""
        return np.concatenate([self.train, self.val, self.earlier])


class PixelMoments(NamedTuple):
    """Over all channels of some images, on a scale of 0 to 1."""

    mean: float
    deviation: float


def no_digests() -> np.ndarray:
    return np.empty((0, 2), np.int64)


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def pixel_digests(images: Iterable[np.ndarray]) -> np.ndarray:
    return np.array([digest(image.tobytes()) for image in images], np.int64)


def is_among(images: np.ndarray, others: np.ndarray) -> np.ndarray:
    """bool [N]: which of the images are also among the others."""
    return np.isin(images[:, 0], others[:, 0]) | np.isin(images[:, 1], others[:, 1])


def pair_off(images: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Like `is_among`, but each of the others stands for one image only: the first that matches it."""
    paired, taken = np.zeros(len(images), bool), np.zeros(len(others), bool)
    for kind in (0, 1):
        waiting = defaultdict(list)
        for other, value in zip(np.flatnonzero(~taken), others[~taken, kind].tolist(), strict=True):
            waiting[value].append(other)
        for image, value in zip(np.flatnonzero(~paired), images[~paired, kind].tolist(), strict=True):
            if waiting.get(value):
                paired[image] = taken[waiting[value].pop()] = True
    return paired
