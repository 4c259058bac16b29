"""Bring any image to one size and number of channels."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence, ImageStat

from hcapsnet.data.opening import in_threads, opened
from hcapsnet.data.options import DataOptions
from hcapsnet.data.pixel_range import deep_values, in_eight_bits
from hcapsnet.data.record import digest
from hcapsnet.errors import UsageError

if TYPE_CHECKING:
    import torch

ImageShape = tuple[int, int, int]  # channels, height, width

DEFAULT_SIDE = 64
_GREY_MODES = frozenset(["1", "L", "LA", "I", "F"])
_NEARLY_WHITE = 224


def choose_shape(paths: Iterable[Path], side: int | None) -> ImageShape:
    """One channel if every image is grey. Without `side`, small images of one size keep it."""
    channels, sizes = 1, set()
    for path in paths:
        # Decoding meets the same fault, and reports it.
        with suppress(OSError, ValueError), open(path, "rb") as file, opened(file) as image:
            sizes.add(image.size)
            channels = channels if image.mode.split(";")[0] in _GREY_MODES else 3
            if side is None and (len(sizes) > 1 or max(image.size) > DEFAULT_SIDE):
                side = DEFAULT_SIDE
        if side is not None and channels == 3:
            break
    width, height = sizes.pop() if side is None and sizes else (side or DEFAULT_SIDE,) * 2
    return channels, height, width


def fit_image(
    image: Image.Image, shape: ImageShape, options: DataOptions, file: IO[bytes] | None = None
) -> np.ndarray:
    """uint8 [C, H, W]: in 8 bits, upright, opaque, and scaled whole. `file` is where `image` was opened."""
    channels, height, width = shape
    values = deep_values(image, file, options)
    plain = image.copy() if values is None else in_eight_bits(values, image.mode == "F", options)
    # Pillow would write the photo's other tags out again, and fail on one that a camera has mistyped.
    plain.info = {key: value for key, value in plain.info.items() if key == "transparency"}
    plain.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    ImageOps.exif_transpose(plain, in_place=True)
    if plain.has_transparency_data:
        plain = plain.convert("RGBA")
        visible = ImageStat.Stat(plain.convert("L"), plain.getchannel("A"))
        is_white = visible.sum[0] > _NEARLY_WHITE * visible.count[0]
        ground = "black" if is_white and not options.literal else "white"
        plain = Image.alpha_composite(Image.new("RGBA", plain.size, ground), plain)
    plain = plain.convert("L" if channels == 1 else "RGB")
    if options.stretch:
        plain = plain.resize((width, height), Image.Resampling.BILINEAR)
    else:
        # A sliver is widened first, or it would be scaled to no pixel at all.
        size = max(plain.width, plain.height // height), max(plain.height, plain.width // width)
        plain = ImageOps.pad(plain.resize(size), (width, height), Image.Resampling.BILINEAR)
    return np.asarray(plain).reshape(height, width, channels).transpose(2, 0, 1)


def decode_images(
    paths: Sequence[Path | IO[bytes]], shape: ImageShape, options: DataOptions, *, digests: bool = False
) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
    """uint8 [N, C, H, W], the files' int64 `digests` [N], and why the file at each failed position failed."""
    pixels = np.zeros((len(paths), *shape), dtype=np.uint8)
    file_digests = np.zeros(len(paths), np.int64)
    failures = {}

    def decode(position: int) -> None:
        path = paths[position]
        try:
            # Given a path, Pillow would map a TIFF and garble a rotated one.
            with open(path, "rb") if isinstance(path, str | Path) else path as file, opened(file) as image:
                if not options.literal:
                    _refuse_hidden_content(image)
                # A JPEG can be decoded at a fraction of its size, which is many times faster.
                image.draft(None, (2 * max(shape[1:]),) * 2)
                pixels[position] = fit_image(image, shape, options, file)
                if digests:
                    file.seek(0)
                    file_digests[position] = digest(file.read())
        except (OSError, ValueError) as error:
            failures[position] = getattr(error, "strerror", None) or str(error)

    in_threads(decode, len(paths))
    return pixels, file_digests, dict(sorted(failures.items()))


def load_images(
    paths: Sequence[Path], shape: ImageShape, options: DataOptions
) -> tuple[torch.Tensor, dict[Path, str]]:
    """uint8 [n, C, H, W] of the readable files in order, and why each of the others failed."""
    import torch

    pixels, _, failures = decode_images(paths, shape, options)
    readable = np.delete(pixels, list(failures), axis=0)
    return torch.from_numpy(readable), {paths[position]: why for position, why in failures.items()}


def _refuse_hidden_content(image: Image.Image) -> None:
    """The model would see only the first frame, and only the channels that Pillow has a name for."""
    tags, frames = getattr(image, "tag_v2", {}), getattr(image, "n_frames", 1)
    if tags and frames > 1:  # The lowest bit marks a thumbnail, or a level of a pyramid.
        frames = sum(not tags.get(ExifTags.Base.NewSubfileType, 0) & 1 for _ in ImageSequence.Iterator(image))
        image.seek(0)
    if frames > 1:
        raise UsageError(f"it holds {frames} pages or frames; save the one to classify as a file of its own")
    if (channels := tags.get(ExifTags.Base.SamplesPerPixel, 1)) > len(image.getbands()):
        raise UsageError(f"it holds {channels} channels; save it as grey or RGB")
