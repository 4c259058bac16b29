"""Datasets: the built-in ones, image folders and CSV manifests. Importing this does not import torch."""

from hcapsnet.data.dataset import Dataset, load_dataset, load_test_split
from hcapsnet.data.images import ImageShape, find_images, load_images
from hcapsnet.data.options import BUILT_IN, DataOptions
from hcapsnet.data.split import Batch, Split

__all__ = [
    "BUILT_IN",
    "Batch",
    "DataOptions",
    "Dataset",
    "ImageShape",
    "Split",
    "find_images",
    "load_dataset",
    "load_images",
    "load_test_split",
]
