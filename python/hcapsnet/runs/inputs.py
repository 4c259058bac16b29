"""The forms in which a classifier takes images, and their pixels in batches."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from hcapsnet.data import DataOptions, ImageShape, find_images
from hcapsnet.data.images import decode_images, fit_image
from hcapsnet.data.pixel_range import SIXTEEN_BITS
from hcapsnet.errors import UsageError
from hcapsnet.runs.evaluation import inference_batch_size

ImageSource = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | np.ndarray
Images = ImageSource | Iterable[ImageSource] | Tensor
Entry = Path | io.BytesIO | Image.Image | np.ndarray
Listed = Tensor | Sequence[Entry]


def list_images(images: Images, shape: ImageShape) -> Listed:
    """Pixels [N, C, H, W] as they are; anything else as one entry for each image."""
    if isinstance(images, np.ndarray) and images.shape[1:] == shape:
        images = torch.from_numpy(images.copy())
    if isinstance(images, Tensor):
        if images.dtype != torch.uint8 or images.shape[1:] != shape:
            raise UsageError(
                f"pixels must be uint8 [N, {', '.join(map(str, shape))}], "
                f"not {images.dtype} {list(images.shape)}"
            )
        return images
    single = (
        images.ndim < 4
        if isinstance(images, np.ndarray)
        else isinstance(images, str | bytes | bytearray | memoryview) or hasattr(images, "read")
    )
    several = images if isinstance(images, Iterable) and not single else [images]
    return [image for source in several for image in _images_in(source)]


def pixel_batches(images: Listed, shape: ImageShape, options: DataOptions) -> Iterator[Tensor]:
    """uint8 [n, C, H, W] for each batch, prepared as the `options` of a run say."""
    size = inference_batch_size(shape)
    for start in range(0, len(images), size):
        batch = images[start : start + size]
        if isinstance(batch, Tensor):
            yield batch
            continue
        files = {n: source for n, source in enumerate(batch, start) if isinstance(source, Path | io.BytesIO)}
        decoded, _, failures = decode_images(list(files.values()), shape, options)
        if failures:
            names = [file if isinstance(file, Path) else f"image {n}" for n, file in files.items()]
            raise UsageError("; ".join(f"cannot read {names[n]}: {why}" for n, why in failures.items()))
        read = iter(decoded)
        pixels = [next(read) if isinstance(s, Path | io.BytesIO) else _fit(s, shape, options) for s in batch]
        yield torch.from_numpy(np.stack(pixels))


def _fit(image: Image.Image | np.ndarray, shape: ImageShape, options: DataOptions) -> np.ndarray:
    if isinstance(image, np.ndarray):
        return fit_image(Image.fromarray(image), shape, options)
    # Pillow cuts deep colour to its high byte, and leaves no sign of that in the image.
    may_be_cut = image.mode.startswith("RGB") and options.pixel_range not in (None, SIXTEEN_BITS)
    tags = getattr(image, "tag_v2", None)
    is_odd = tags and (tags.prefix == b"MM" or tags.get(ExifTags.Base.PhotometricInterpretation) == 0)
    if (may_be_cut and image.format != "JPEG") or (is_odd and image.mode[0] in "IF"):
        raise UsageError(
            "Pillow may have misread this image's values of over 8 bits. Pass its file or its bytes, "
            "or a uint8 array if it has 8 bits"
        )
    return fit_image(image, shape, options)


def _images_in(source: Any) -> Sequence[Entry]:
    if isinstance(source, str | os.PathLike):
        return find_images([source]) if os.fspath(source) and os.path.isdir(source) else [Path(source)]
    if isinstance(source, Image.Image):
        return [source]
    if isinstance(source, np.ndarray):
        is_picture = source.ndim == 2 or (source.ndim == 3 and source.shape[2] in (1, 3, 4))
        if source.dtype != np.uint8 or not is_picture or not source.size:
            raise UsageError(
                "an image's array must be uint8 [H, W], or [H, W, C] with 1, 3 or 4 channels, "
                f"not {source.dtype} {list(source.shape)}"
            )
        return [source[..., 0] if source.shape[2:] == (1,) else source]
    if isinstance(source, io.TextIOBase):
        raise UsageError('an image file must be opened in binary mode, "rb"')
    if hasattr(source, "read"):
        return [io.BytesIO(source.read())]
    if isinstance(source, bytes | bytearray | memoryview):
        return [io.BytesIO(source)]
    raise UsageError(
        "an image must be a file or folder name, an open file, bytes, a PIL image or an array, "
        f"not {type(source).__name__}"
    )
