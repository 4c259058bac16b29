"""Read the images of a listing into splits, and say what stands in the way."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from hcapsnet import limits
from hcapsnet.data.images import ImageShape, decode_images, fit_image
from hcapsnet.data.listing import Listing, Problem, Sample
from hcapsnet.data.options import DataOptions
from hcapsnet.data.record import no_digests, pixel_digests
from hcapsnet.data.sampling import Parts
from hcapsnet.data.split import Split
from hcapsnet.errors import UsageError
from hcapsnet.formatting import counted, some_of

_FILES_AT_ONCE = 512
_LINE_WIDTH = 700


class Loaded(NamedTuple):
    samples: list[Sample]  # the readable ones
    pixels: np.ndarray | None  # None if they are to be streamed
    digests: np.ndarray
    problems: list[Problem]


def load_parts(
    source: str, listing: Listing, parts: Parts, shape: ImageShape, options: DataOptions
) -> tuple[dict[str, Split], tuple[str, ...]]:
    """A split for each part, and a line for each kind of image that was left out."""
    import torch

    total = sum(map(len, parts.values()))
    keep = total * math.prod(shape) <= options.memory_gb * 2**30
    held = total if keep or listing.pixels is not None else min(max(map(len, parts.values())), _FILES_AT_ONCE)
    limits.check_memory(
        {f"{counted(held, 'image')} of {'×'.join(map(str, shape))}": held * math.prod(shape)},
        f"try a smaller --image-size or {'--memory-gb' if listing.pixels is None else '--train-limit'}",
    )
    with progress_bar(total) as progress:
        loaded = {
            name: load_samples(listing, samples, shape, options, keep, progress)
            for name, samples in parts.items()
        }
    problems = [*listing.problems, *(problem for part in loaded.values() for problem in part.problems)]
    if problems and not options.skip_bad:
        count = counted(sum(len(problem.names) for problem in problems), "image")
        raise UsageError(
            f"{count} cannot be used. Mend them, or pass --skip-bad to leave them out"
            + _examples(problems, listing.notes)
        )

    splits = {}
    for name, (samples, pixels, digests, _) in loaded.items():
        if not samples:
            raise UsageError(f"{source} {_why_empty(name, parts)}{_examples(problems, listing.notes)}")
        splits[name] = Split(
            [sample.name for sample in samples],
            torch.tensor([sample.label for sample in samples], dtype=torch.int64),
            shape,
            files_of(samples) if pixels is None else torch.from_numpy(pixels),
            digests,
            options,
            [sample.group for sample in samples],
        )
    return splits, (*listing.left_out, *map(str, problems))


def load_samples(
    listing: Listing,
    samples: list[Sample],
    shape: ImageShape,
    options: DataOptions,
    keep: bool,
    progress: tqdm,
) -> Loaded:
    """Decode every sample, and `keep` the pixels or not."""
    if listing.pixels is not None:
        return _from_arrays(
            samples, listing.pixels[np.array([s.source for s in samples], int)], shape, options
        )
    pixels = np.empty((len(samples) if keep else 0, *shape), dtype=np.uint8)
    readable: list[Sample] = []
    digests, problems = [no_digests()], []
    for start in range(0, len(samples), _FILES_AT_ONCE):
        chunk = samples[start : start + _FILES_AT_ONCE]
        decoded, of_files, failures = decode_images(files_of(chunk), shape, options, digests=True)
        problems += [Problem([chunk[position].name], why) for position, why in failures.items()]
        good = [position for position in range(len(chunk)) if position not in failures]
        if keep:
            pixels[len(readable) : len(readable) + len(good)] = decoded[good]
        readable += [chunk[position] for position in good]
        digests.append(np.stack([of_files, pixel_digests(decoded)], axis=1)[good])
        progress.update(len(chunk))
    return Loaded(readable, pixels[: len(readable)] if keep else None, np.concatenate(digests), problems)


def skipped_lines(skipped: Sequence[str]) -> str:
    """The first few, to print."""
    return some_of([f"Skipped {line}" for line in skipped], "\n", width=_LINE_WIDTH, count=12)


def progress_bar(total: int) -> tqdm:
    return tqdm(total=total, desc="Reading images", unit="image", leave=False, disable=None, delay=1)


def files_of(samples: list[Sample]) -> list[Path]:
    return [sample.source for sample in samples if isinstance(sample.source, Path)]


def _from_arrays(
    samples: list[Sample], pixels: np.ndarray, shape: ImageShape, options: DataOptions
) -> Loaded:
    """The pixels at their own size stand in for a file."""
    original = fitted = pixel_digests(pixels)
    if pixels.shape[1:] != shape and len(pixels):
        pictures = pixels[:, 0] if pixels.shape[1] == 1 else pixels.transpose(0, 2, 3, 1)
        pixels = np.array([fit_image(Image.fromarray(picture), shape, options) for picture in pictures])
        fitted = pixel_digests(pixels)
    return Loaded(samples, np.ascontiguousarray(pixels), np.stack([original, fitted], axis=1), [])


def _why_empty(split: str, parts: Parts) -> str:
    if parts[split] or "train" not in parts:
        return f"has no usable {split} image"
    if split == "train":
        return "has no training images with a usable label"
    return f"is too small for a {split} split: no class has two images, apart from copies and groups"


def _examples(problems: Sequence[Problem], notes: Sequence[str]) -> str:
    """The first few problems, the advice on all, and the notes, which may hold the cause."""
    if not problems:
        return ""
    advice = dict.fromkeys(f"{problem.advice}." for problem in problems if problem.advice)
    return "\n".join(
        [":", "  " + some_of(list(map(str, problems)), "\n  ", width=_LINE_WIDTH), *advice, *notes]
    )
