"""Images of more than 8 bits a channel: their values, and which of those are black and white."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from hcapsnet.data.opening import in_threads, opened
from hcapsnet.data.options import DataOptions, PixelRange
from hcapsnet.errors import UsageError
from hcapsnet.formatting import counted

SIXTEEN_BITS = (0.0, 65535.0)
_NEVER_DEEP = (".jpg", ".jpeg", ".webp", ".gif", ".bmp")
# An image that spans less of the range than this is left with 16 grey levels or fewer.
_FAINT = 1 / 16
_VALUES_SAMPLED = 2**16


def measure_pixel_range(paths: Sequence[Path], options: DataOptions) -> PixelRange | None:
    """The lowest and the highest value in these images. None leaves each to the range of its type."""
    candidates = [path for path in paths if path.suffix.lower() not in _NEVER_DEEP]
    extents, kinds = [], set()

    def measure(number: int) -> None:
        # Decoding meets the same fault, and reports it.
        with suppress(OSError, ValueError), open(candidates[number], "rb") as file, opened(file) as image:
            if (values := deep_values(image, file, options)) is not None:
                values = values[..., :3] if values.ndim == 3 else values
                values = values[np.abs(values) < 1e38]  # NaN, infinity and the largest floats mean no data
                bulk = np.quantile(values[:: 1 + values.size // _VALUES_SAMPLED], (0.001, 0.999))
                extents.append((values.min(), *bulk, values.max()))
                kinds.add(image.mode == "F")

    in_threads(measure, len(candidates))
    if len(kinds) != 1:  # Integers and floats have no scale in common.
        return None
    lowest, dark, bright, highest = np.array(extents, float).T
    black, white = float(lowest.min()), float(highest.max())
    faint = (dark < bright) & (bright - dark < _FAINT * (white - black))
    if 4 * faint.sum() >= len(faint):
        raise UsageError(
            f"the training images hold values from {black:g} to {white:g}, and in 8 bits that leaves few "
            f"grey levels to {counted(int(faint.sum()), 'image')}. Choose black and white: "
            f"--pixel-range={dark[faint].min():g},{bright[faint].max():g} suits those images"
        )
    return black, white if white > black else black + max(1.0, abs(black))


def deep_values(image: Image.Image, file: IO[bytes] | None, options: DataOptions) -> np.ndarray | None:
    """float32 [H, W] or [H, W, C], not yet turned upright; or None for an image of 8 bits.

    Pillow keeps only the high byte of deep colour and misreads some deep TIFFs, so where there is a `file`,
    imagecodecs decodes those.
    """
    tags, is_deep_grey = getattr(image, "tag_v2", {}), image.mode.split(";")[0] in ("I", "F")
    bits = max(tags.get(ExifTags.Base.BitsPerSample, [16 if ";16" in str(getattr(image, "tile", "")) else 8]))
    is_deep_colour = image.mode.startswith("RGB") and bits > 8 and image.format in ("PNG", "TIFF")
    if file is None or not (is_deep_colour or (is_deep_grey and tags)):
        return np.asarray(image, np.float32) if is_deep_grey else None

    from imagecodecs import png_decode, tiff_decode

    file.seek(0)
    values = np.asarray((tiff_decode if tags else png_decode)(file.read()), np.float32)
    if values.ndim == 3 and tags.get(ExifTags.Base.PlanarConfiguration) == 2:
        values = np.moveaxis(values, 0, -1)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0 and not options.literal:  # WhiteIsZero
        return (1 if image.mode == "F" else 2**bits - 1) - values
    if values.ndim == 3:  # Grey with opacity has two channels, and Pillow calls it RGBA.
        return values[..., [0, 0, 0, 1] if values.shape[2] == 2 else slice(len(image.mode))]
    return values


def in_eight_bits(values: np.ndarray, is_float: bool, options: DataOptions) -> Image.Image:
    """Deep values scaled by the pixel range, or else by the range of their type."""
    highest = np.nan_to_num(values).max()
    black, white = options.pixel_range or (0, next((n for n in (1, 255) if is_float and highest <= n), 65535))
    if not (options.pixel_range or options.literal) and values.any() and highest < _FAINT * white:
        raise UsageError(
            f"its highest value is {highest:g} of {white:g}, so it would come out almost black. "
            "Convert it to 8 bits, or train with --pixel-range"
        )
    if values.ndim == 3 and (black, white) == SIXTEEN_BITS:  # the high byte, as Pillow gives it
        return Image.fromarray((values // 256).astype(np.uint8))
    scaled = (np.nan_to_num(values, nan=black).clip(black, white) - black) * (255 / (white - black))
    if values.ndim == 3:
        scaled[..., 3:] = values[..., 3:] / 257  # opacity is no measurement
    return Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
