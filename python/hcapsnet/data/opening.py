"""Open image files: only the listed formats, within the limits on size, and with bounded memory."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Semaphore
from typing import IO

from PIL import Image, JpegImagePlugin, UnidentifiedImageError

from hcapsnet.errors import UsageError

_FORMATS = ("PNG", "TIFF", "BMP", "GIF", "WEBP", "AVIF", "JPEG2000", "PPM")
_MOST_JPEG_PIXELS = 500_000_000
_THREADS = min(16, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
_LARGE_PIXELS = 2**24
# Over all pools, since a streamed split reads several batches at once.
_SMALL_IMAGES, _LARGE_IMAGES = Semaphore(_THREADS), Semaphore(1)


@contextmanager
def opened(file: IO[bytes]) -> Iterator[Image.Image]:
    """The image in a file, not yet decoded. Whatever goes wrong with it becomes a `UsageError`.

    Only one large image is open at a time. A JPEG is large only if it is progressive, since the others are
    decoded at a fraction of their size.
    """
    try:
        image = _open(file)
        is_whole = image.format != "JPEG" or image.info.get("progressive")
        with _LARGE_IMAGES if is_whole and image.width * image.height > _LARGE_PIXELS else _SMALL_IMAGES:
            yield image
    except UnidentifiedImageError as error:
        raise UsageError("not an image in a format that can be read") from error
    except Image.DecompressionBombError as error:
        raise _too_large(2 * (Image.MAX_IMAGE_PIXELS or 0), "any format but JPEG") from error
    except Exception as error:  # Decoders raise many types on damaged files.
        raise UsageError(str(error) or type(error).__name__) from error


def in_threads(work: Callable[[int], None], count: int) -> None:
    """Call `work` with each number below `count`."""

    def share(first: int) -> None:
        for number in range(first, count, _THREADS):
            work(number)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(share, range(min(count, _THREADS))))


def _open(file: IO[bytes]) -> Image.Image:
    """Pillow's limit on pixels is below what phones take, so a JPEG is opened without it."""
    try:
        image = JpegImagePlugin.JpegImageFile(file)
    except SyntaxError:  # Pillow's word for "another format"
        return Image.open(file, formats=_FORMATS)
    if image.width * image.height > _MOST_JPEG_PIXELS:
        raise _too_large(_MOST_JPEG_PIXELS, "a JPEG")
    return image


def _too_large(limit: int, kind: str) -> UsageError:
    return UsageError(f"over the limit of {limit // 10**6} megapixels for {kind}; scale it down")
