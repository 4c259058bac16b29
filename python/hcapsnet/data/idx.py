"""MNIST and Fashion-MNIST in their IDX files."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from hcapsnet.errors import UsageError

_PREFIXES = {"train": "train", "test": "t10k"}
IDX_FILES = "train-images-idx3-ubyte, train-labels-idx1-ubyte and the two t10k files, gzipped or not"

Arrays = dict[str, tuple[np.ndarray, np.ndarray]]  # by split: uint8 [N, C, H, W], and N class numbers


def read_idx_folder(folder: Path) -> Arrays | None:
    """Both splits, or None unless the folder holds all four files."""
    arrays = {}
    for split, prefix in _PREFIXES.items():
        # Some unpacking tools name the file train-images.idx3-ubyte.
        image_file, label_file = (
            next(filter(Path.is_file, sorted(folder.glob(f"{prefix}-{kind}-ubyte*"))), None)
            for kind in ("images[-.]idx3", "labels[-.]idx1")
        )
        if not (image_file and label_file):
            return None
        images, labels = _read(image_file, dimensions=3), _read(label_file, dimensions=1)
        if len(images) != len(labels):
            raise UsageError(f"{image_file} holds {len(images)} images but {label_file} {len(labels)} labels")
        arrays[split] = images[:, None], labels
    return arrays


def _read(path: Path, dimensions: int) -> np.ndarray:
    try:
        raw = path.read_bytes()
        # By its content, since browsers keep the name when they unpack a download.
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    start = 4 + 4 * dimensions
    if len(raw) < start or raw[:4] != bytes([0, 0, 8, dimensions]):
        raise UsageError(f"{path} is not an IDX file of {'images' if dimensions == 3 else 'labels'}")
    shape = np.frombuffer(raw, ">u4", dimensions, offset=4).tolist()
    if len(raw) - start != math.prod(shape):
        raise UsageError(
            f"{path} is damaged: it holds {len(raw) - start} of {math.prod(shape)} bytes of data"
        )
    return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)
