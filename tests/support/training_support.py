"""Tiny data and networks for the tests of training."""

import numpy as np
import torch
from PIL import Image

from hcapsnet.data import DataOptions, load_dataset
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.models.base import Target
from hcapsnet.runs.folder import RunFolder
from hcapsnet.training import TrainConfig
from hcapsnet.training.config import configure_new_run, with_defaults
from hcapsnet.training.loop import Trainer
from hcapsnet.training.processes import Processes

SIDE = 8
# The corner that is bright in each class's pictures.
CORNERS = {"top/left": (0, 0), "top/right": (0, 4), "bottom/left": (4, 0), "bottom/right": (4, 4)}
TINY = {
    "encoder": "C8 P",
    "branches": ["C8s2"],
    "decoder_units": [8],
    "batch_size": 8,
    "epochs": 2,
    "mixup": 0.2,
    "shift": 0.1,
    "erase": 0.3,
}
TINY_FLAGS = ["--recipe", "quick", "--device", "cpu"] + [
    word for key, value in TINY.items() for word in ("--set", f"{key}={value}".replace("'", '"'))
]


def corner_picture(name, rng):
    row, column = CORNERS[name]
    pixels = rng.integers(0, 80, (SIDE, SIDE), dtype=np.uint8)
    pixels[row : row + 4, column : column + 4] += 160
    return Image.fromarray(pixels)


def write_corners(folder, per_class=10, seed=0):
    """32 training and 8 test images by default, so an epoch has four steps."""
    rng = np.random.default_rng(seed)
    for name in CORNERS:
        (folder / name).mkdir(parents=True)
        for number in range(per_class):
            corner_picture(name, rng).save(folder / name / f"{number}.png")
    return folder


def tiny_request(data, out, settings=(), **changes):
    options = {"recipe": "quick", "device": "cpu", "quiet": True, **changes}
    return TrainConfig(data=data, out=out, settings={**TINY, **dict(settings)}, **options)


def tiny_trainer(data, out, settings=(), device="cpu", **changes):
    request = tiny_request(data, out, settings, **changes)
    dataset = load_dataset(data, changes.get("data_options", DataOptions()))
    device = torch.device(device)
    config = configure_new_run(with_defaults(request, device), dataset)
    trainer = Trainer(config, dataset, Processes(device))
    trainer.start()
    return trainer


def weights(run):
    return RunFolder(run).read_checkpoint()[1]["model"]


def history(run):
    return [
        {k: value for k, value in record.items() if k != "seconds"}
        for record in RunFolder(run).read_history()
    ]


def assert_same_run(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
    assert history(first) == history(second)


def tree(*sizes):
    """A hierarchy with these level sizes."""
    rows = []
    for leaf in range(sizes[-1]):
        path = [leaf]
        for size in reversed(sizes[:-1]):
            path.insert(0, path[0] % size)
        rows.append([f"class {index}" for index in path])
    return Hierarchy.from_rows([f"level {level}" for level in range(len(sizes))], rows)


def targets_of(hierarchy, labels):
    return [Target(level, level.amax(1)) for level in hierarchy.targets(torch.tensor(labels))]
