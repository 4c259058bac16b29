"""One part of a dataset (train, val or test), held in memory or streamed from its files."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hcapsnet.data.images import ImageShape, load_images
from hcapsnet.data.options import DataOptions, PixelRange
from hcapsnet.data.record import PixelMoments, no_digests
from hcapsnet.errors import UsageError

if TYPE_CHECKING:
    import torch

_BATCHES_AHEAD = 4
_IMAGES_AT_ONCE = 512
_SHARE_OF_FREE_GPU_MEMORY = 0.5


class Batch(NamedTuple):
    images: torch.Tensor  # uint8 [n, C, H, W]
    labels: torch.Tensor  # int64 [n, levels]


@dataclass(frozen=True, eq=False)
class Split:
    """Images and their labels. All that it returns is on the device of `labels`."""

    names: Sequence[str]  # file names, relative to the dataset
    labels: torch.Tensor  # int64 [N, levels], -1 where a level is unlabelled
    image_shape: ImageShape
    _source: torch.Tensor | Sequence[Path]
    digests: np.ndarray = field(default_factory=no_digests)  # int64 [N, 2]: of each file, and of its pixels
    options: DataOptions = field(default_factory=DataOptions)  # how its files become pixels
    groups: Sequence[str | None] = ()  # each image's patient, video or the like

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Split({len(self)} images of {self.image_shape}, resident={self.resident})"

    @property
    def pixel_range(self) -> PixelRange | None:
        """Black and white in images of over 8 bits."""
        return self.options.pixel_range

    @property
    def resident(self) -> bool:
        """Whether all images are on the device, so that `images` needs no copy and no synchronisation."""
        return not isinstance(self._source, Sequence) and self._source.device == self.labels.device

    def to(self, device: torch.device | str) -> Split:
        """This split on a device. Images that would take over half of a GPU's free memory are streamed."""
        import torch

        labels, source = self.labels.to(device), self._source
        if not isinstance(source, Sequence) and (
            not labels.is_cuda
            or source.nbytes <= _SHARE_OF_FREE_GPU_MEMORY * torch.cuda.mem_get_info(labels.device)[0]
        ):
            source = source.to(device)
        return replace(self, labels=labels, _source=source)

    def where(self, keep: np.ndarray) -> Split:
        """The images that bool [N] marks."""
        if keep.all():
            return self
        kept, source = np.flatnonzero(keep).tolist(), self._source
        return replace(
            self,
            names=self.names_where(keep),
            labels=self.labels[kept],
            _source=[source[index] for index in kept] if isinstance(source, Sequence) else source[kept],
            digests=self.digests[keep],
            groups=list(compress(self.groups, keep)),
        )

    def names_where(self, marked: np.ndarray) -> list[str]:
        return [self.names[index] for index in np.flatnonzero(marked).tolist()]

    def images(self, indices: torch.Tensor | Sequence[int]) -> torch.Tensor:
        """uint8 [n, C, H, W]."""
        return self._fetch(_as_tensor(indices)).to(self.labels.device)

    def batches(self, index_batches: Iterable[torch.Tensor | Sequence[int]]) -> Iterator[Batch]:
        """A batch for each set of indices, in order. When streaming, the next few are read meanwhile."""
        if self.resident:
            for indices in map(_as_tensor, index_batches):
                yield Batch(self.images(indices), self.labels[indices])
            return
        pending: deque[tuple[torch.Tensor, Future[torch.Tensor]]] = deque()
        pool = ThreadPoolExecutor(_BATCHES_AHEAD)
        try:
            for indices in map(_as_tensor, index_batches):
                pending.append((indices, pool.submit(self._fetch, indices.cpu())))
                if len(pending) > _BATCHES_AHEAD:
                    yield self._deliver(*pending.popleft())
            while pending:
                yield self._deliver(*pending.popleft())
        finally:
            pool.shutdown(cancel_futures=True)

    def moments(self, stride: int = 1) -> PixelMoments:
        """Of every `stride`-th image. The deviation is at least one grey level."""
        import torch

        counts = torch.zeros(256, dtype=torch.float64)
        for batch in self.batches(torch.arange(0, len(self), stride).split(_IMAGES_AT_ONCE)):
            counts += torch.bincount(batch.images.flatten(), minlength=256).cpu()
        values, shares = torch.arange(256, dtype=torch.float64) / 255, counts / counts.sum()
        mean = float(shares @ values)
        return PixelMoments(mean, max(float(shares @ (values - mean) ** 2) ** 0.5, 1 / 255))

    def _deliver(self, indices: torch.Tensor, fetched: Future[torch.Tensor]) -> Batch:
        images = fetched.result()
        if not self.labels.is_cuda:
            return Batch(images.to(self.labels.device), self.labels[indices])
        # Indexing with host indices would wait for the GPU.
        labels = self.labels[indices.to(self.labels.device, non_blocking=True)]
        # Pinned here, not in the reading threads: a CUDA call from those would break a graph capture.
        return Batch(images.pin_memory().to(self.labels.device, non_blocking=True), labels)

    def _fetch(self, indices: torch.Tensor) -> torch.Tensor:
        if not isinstance(self._source, Sequence):
            return self._source[indices.to(self._source.device)]
        files = [self._source[index] for index in indices.tolist()]
        images, failures = load_images(files, self.image_shape, self.options)
        if failures:
            path, why = next(iter(failures.items()))
            raise UsageError(f"{path} can no longer be read: {why}")
        return images


def _as_tensor(indices: torch.Tensor | Sequence[int]) -> torch.Tensor:
    import torch

    return torch.as_tensor(indices, dtype=torch.int64)
