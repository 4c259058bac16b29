"""Fashion-MNIST, MNIST and the CIFARs: from `--data-dir`, a system package or torchvision's download."""

import contextlib
import os
import socket
import sys
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path

import numpy as np
from filelock import FileLock

from hcapsnet.data.folders import list_folder
from hcapsnet.data.idx import IDX_FILES, Arrays, read_idx_folder
from hcapsnet.data.image_files import list_files
from hcapsnet.data.listing import Entry, Listing, label_entries
from hcapsnet.data.options import DataOptions
from hcapsnet.errors import UsageError
from hcapsnet.hierarchy import Hierarchy

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

_TORCHVISION_CLASSES = {
    "fashion-mnist": "FashionMNIST",
    "mnist": "MNIST",
    "cifar10": "CIFAR10",
    "cifar10-dag": "CIFAR10",
    "cifar100": "CIFAR100",
}
_CIFAR_FOLDERS = {"CIFAR10": "cifar-10-batches-py", "CIFAR100": "cifar-100-python"}
_DOWNLOAD_TIMEOUT_SECONDS = 20
# MNIST's many look-alikes have the same file names and sizes, so only the labels tell them apart.
_FIRST_OF_60000_LABELS = {"mnist": [5, 0, 4, 1, 9, 2, 1, 3], "fashion-mnist": [9, 0, 0, 3, 0, 2, 7, 2]}


def list_built_in(name: str, options: DataOptions, hierarchy: Hierarchy | None) -> Listing:
    """A built-in dataset, under its own hierarchy or another one that names its classes."""
    # Each file lists the finest classes in the order of the dataset's own label numbers.
    file = Path(__file__).parent / "hierarchies" / f"{name}.csv"
    own = Hierarchy.from_csv(file, repeated_names="shared", encoding="utf-8", header_line=1)
    kind = _TORCHVISION_CLASSES[name]
    if (data_dir := options.data_dir) is None:
        folder, arrays = _installed_or_downloaded(name, kind)
    elif found := _read(kind, Path(data_dir)):
        folder, arrays = Path(data_dir), found
    else:
        return _list_copies(name, kind, Path(data_dir), hierarchy or own)

    classes = own.classes[-1]
    entries: list[Entry] = []
    for split, (images, labels) in arrays.items():
        if labels.max(initial=0) >= len(classes) or images.shape[1:] != arrays["train"][0].shape[1:]:
            raise UsageError(f"the files in {folder} are not {name}: their labels or image sizes do not fit")
        entries += [
            Entry(f"{split}/{number}", len(entries) + number, (classes[label],), split)
            for number, label in enumerate(labels.tolist())
        ]
    pixels = np.concatenate([images for images, _ in arrays.values()])
    listing = replace(label_entries(entries, hierarchy or own), pixels=pixels).noting(f"Read from {folder}.")
    labels, expected = arrays["train"][1], _FIRST_OF_60000_LABELS.get(name, [])
    if len(labels) == 60_000 and labels[: len(expected)].tolist() != expected:
        return replace(
            listing, doubts=(f"the files in {folder} are not {name}: its first labels are different",)
        )
    return listing


def _list_copies(name: str, kind: str, folder: Path, hierarchy: Hierarchy) -> Listing:
    if not (folder / "train").is_dir() or not list_files(folder / "train")[0]:
        fault = f"holds no {name}" if folder.is_dir() else "is not a folder"
        raise UsageError(
            f"--data-dir {folder} {fault}. Expected {_expected_files(kind)}, or images in train/CLASS/ and "
            "test/CLASS/. Leave --data-dir out to download the dataset"
        )
    listing = list_folder(folder, hierarchy, DataOptions())
    lossy = any(sample.name.lower().endswith((".jpg", ".jpeg")) for sample in listing.samples)
    origin = f"Read from {'JPEG copies' if lossy else 'image files'}, not the dataset's original files."
    return replace(listing, notes=(origin, *listing.notes))


def _read(kind: str, folder: Path) -> Arrays | None:
    if kind not in _CIFAR_FOLDERS:
        candidates = (folder / kind / "raw", folder / "raw", folder)
        return next(filter(None, map(read_idx_folder, candidates)), None)

    root = folder.parent if folder.name == _CIFAR_FOLDERS[kind] else folder
    if not (root / _CIFAR_FOLDERS[kind]).is_dir():
        return None
    from torchvision import datasets

    try:
        # The files are pickles. torchvision checks their digests before it opens them.
        parts = {split: getattr(datasets, kind)(root, train=split == "train") for split in ("train", "test")}
    except RuntimeError as error:
        raise UsageError(
            f"{root / _CIFAR_FOLDERS[kind]} is incomplete or damaged: delete it, and fetch or unpack it again"
        ) from error
    return {split: (part.data.transpose(0, 3, 1, 2), np.array(part.targets)) for split, part in parts.items()}


def _installed_or_downloaded(name: str, kind: str) -> tuple[Path, Arrays]:
    if name == "fashion-mnist" and (arrays := read_idx_folder(DEBIAN_FASHION_MNIST)):
        return DEBIAN_FASHION_MNIST, arrays
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hcapsnet"
    with contextlib.ExitStack() as held:
        # One process downloads, and the others wait for whole files. A read-only cache needs no lock.
        with contextlib.suppress(OSError):
            held.enter_context(FileLock(cache / f".{kind}.lock"))
        if arrays := _read(kind, cache) or _download(name, kind, cache):
            return cache, arrays
    raise UsageError(f"the download left no {name} in {cache}. {_other_ways(name, kind)}")


def _download(name: str, kind: str, cache: Path) -> Arrays | None:
    from torchvision import datasets

    # torchvision sets no timeout, so a firewall that drops packets would hang the command.
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            getattr(datasets, kind)(cache, download=True)
    except (OSError, RuntimeError, HTTPException, EOFError) as error:
        reason = str(error).strip().splitlines() or [type(error).__name__]
        raise UsageError(f"could not download {name} ({reason[-1]}). {_other_ways(name, kind)}") from error
    finally:
        socket.setdefaulttimeout(previous)
    return _read(kind, cache)


def _other_ways(name: str, kind: str) -> str:
    package = "; or install Debian's or Ubuntu's package dataset-fashion-mnist" * (name == "fashion-mnist")
    return (
        f"Fetch it another way, and pass --data-dir with a folder that holds {_expected_files(kind)}{package}"
    )


def _expected_files(kind: str) -> str:
    return f"{_CIFAR_FOLDERS[kind]}/" if kind in _CIFAR_FOLDERS else IDX_FILES
