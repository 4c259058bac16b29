"""Read the images of a listing into splits, and say what stands in the way."""

import math
from collections.abc import Sequence
from pathlib import Path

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


def load_parts(
    source: str, listing: Listing, parts: Parts, shape: ImageShape, options: DataOptions
) -> tuple[dict[str, Split], tuple[str, ...]]:
    """A split for each part, and a line for each kind of image that was left out."""
    total = sum(map(len, parts.values()))
    keep = listing.pixels is not None or total * math.prod(shape) <= options.memory_gb * 2**30
    held = total if keep else min(max(map(len, parts.values())), _FILES_AT_ONCE)
    limits.check_memory(
        {f"{counted(held, 'image')} of {'×'.join(map(str, shape))}": held * math.prod(shape)},
        f"try a smaller --image-size or {'--memory-gb' if listing.pixels is None else '--train-limit'}",
    )
    splits, problems = {}, list(listing.problems)
    with tqdm(
        total=total, desc="Reading images", unit="image", leave=False, disable=None, delay=1
    ) as progress:
        for name, samples in parts.items():
            splits[name], unreadable = _load_split(listing, samples, shape, options, keep, progress)
            problems += unreadable
    if problems and not options.skip_bad:
        count = counted(sum(len(problem.names) for problem in problems), "image")
        raise UsageError(
            f"{count} cannot be used. Mend the faults below, or pass --skip-bad to leave such images out"
            + _examples(problems, listing.notes)
        )
    for name, split in splits.items():
        if not split:
            raise UsageError(f"{source} {_why_empty(name, parts)}{_examples(problems, listing.notes)}")
    return splits, (*listing.left_out, *map(str, problems))


def skipped_lines(skipped: Sequence[str]) -> str:
    """The first few, to print."""
    return some_of([f"Skipped {line}" for line in skipped], "\n", width=_LINE_WIDTH, count=12)


def files_of(samples: list[Sample]) -> list[Path]:
    """The samples' files. A dataset that comes as arrays has none."""
    return [sample.source for sample in samples if isinstance(sample.source, Path)]


def _load_split(
    listing: Listing,
    samples: list[Sample],
    shape: ImageShape,
    options: DataOptions,
    keep: bool,
    progress: tqdm,
) -> tuple[Split, list[Problem]]:
    """Decode every sample, and `keep` the pixels or leave them to be streamed."""
    import torch

    pixels = np.empty((len(samples) if keep else 0, *shape), dtype=np.uint8)
    readable: list[Sample] = []
    digests, problems = [no_digests()], []
    for start in range(0, len(samples), _FILES_AT_ONCE):
        chunk = samples[start : start + _FILES_AT_ONCE]
        decoded, of_files, failures = (
            decode_images(files_of(chunk), shape, options, digests=True)
            if listing.pixels is None
            else _fit_arrays(listing.pixels[np.array([sample.source for sample in chunk])], shape, options)
        )
        problems += [Problem([chunk[position].name], why) for position, why in failures.items()]
        good = [position for position in range(len(chunk)) if position not in failures]
        if keep:
            pixels[len(readable) : len(readable) + len(good)] = decoded[good]
        readable += [chunk[position] for position in good]
        digests.append(np.stack([of_files, pixel_digests(decoded)], axis=1)[good])
        progress.update(len(chunk))
    split = Split(
        [sample.name for sample in readable],
        torch.tensor([sample.label for sample in readable], dtype=torch.int64),
        shape,
        torch.from_numpy(pixels[: len(readable)]) if keep else files_of(readable),
        np.concatenate(digests),
        options,
        [sample.group for sample in readable],
    )
    return split, problems


def _fit_arrays(
    pixels: np.ndarray, shape: ImageShape, options: DataOptions
) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
    """As `decode_images`. The pixels at their own size stand in for a file."""
    digests = pixel_digests(pixels)
    if pixels.shape[1:] != shape:
        pictures = pixels[:, 0] if pixels.shape[1] == 1 else pixels.transpose(0, 2, 3, 1)
        pixels = np.array([fit_image(Image.fromarray(picture), shape, options) for picture in pictures])
    return pixels, digests, {}


def _why_empty(split: str, parts: Parts) -> str:
    if parts[split] or "train" not in parts:
        return f"has no usable {split} image"
    if split == "train":
        return "has no training images with a usable label"
    return f"is too small for a {split} split: no class has two images, apart from copies and groups"


def _examples(problems: Sequence[Problem], notes: Sequence[str]) -> str:
    """The first few problems, and the notes that name a flag, since those may hold the cause."""
    lines = some_of(list(map(str, problems)), "\n  ", width=_LINE_WIDTH)
    return "\n".join([":", f"  {lines}", *(note for note in notes if "--" in note)]) if problems else ""
