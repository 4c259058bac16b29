"""The papers' pictures: accuracy and loss weights by epoch, and inputs beside reconstructions."""

import io
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional

from hcapsnet.data import load_test_split
from hcapsnet.report import plot_by_epoch
from hcapsnet.reproduce.catalogue import TABLES
from hcapsnet.reproduce.study import Study
from hcapsnet.runs.classifier import load
from hcapsnet.runs.folder import RunFolder, write_atomically

_EXAMPLES = 10


def write_plots(study: Study, name: str, dataset: str) -> list[Path]:
    """Draw the lowest seed of each finished row of a table."""
    table = TABLES[name]
    runs = {row: seeds[min(seeds)] for row in table.rows if (seeds := study.finished(dataset, row))}
    if not runs:
        return []
    histories = {row: folder.read_history() for row, folder in runs.items()}
    drawn = {"accuracy": plot_by_epoch(histories, "accuracy")}
    if table.shows_reconstructions:
        drawn["reconstructions"] = _rows_of_images(_reconstructions(study, dataset, runs))
    else:
        drawn["loss-weights"] = plot_by_epoch(histories, "level_weights")
    paths = []
    for kind, figure in drawn.items():
        content = io.BytesIO()
        figure.savefig(content, format="png")
        paths.append(study.out / f"{name}-{dataset}-{kind}.png")
        write_atomically(paths[-1], content.getbuffer())
    return paths


@torch.no_grad()
def _reconstructions(study: Study, dataset: str, runs: Mapping[str, RunFolder]) -> dict[str, Tensor]:
    """One test image of each class, and what each run draws from its longest capsule."""
    config = next(iter(runs.values())).read_config()
    folder = study.data_options(dataset).data_dir or config.data.options.data_dir
    options = replace(config.data.options, data_dir=folder, test_limit=_EXAMPLES)
    split, _ = load_test_split(dataset, options, config.hierarchy, config.image_shape, trained_on=True)
    pixels = split.images(range(len(split)))
    rows = {"input": pixels / 255}
    for row, run in runs.items():
        model = load(run.path, "cpu").model
        capsules = model(model.standardise(pixels)).capsules
        masks = [functional.one_hot(level.norm(dim=-1).argmax(1), level.shape[1]) for level in capsules]
        if (drawn := model.reconstruct(capsules, masks)) is not None:
            rows[row] = drawn
    return rows


def _rows_of_images(rows: Mapping[str, Tensor]) -> Figure:
    figure = Figure(figsize=(7.5, 0.1 + 0.6 * len(rows)), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.01, hspace=0)  # type: ignore[union-attr, call-arg]
    for position, (label, images) in enumerate(rows.items(), 1):
        axes = figure.add_subplot(len(rows), 1, position, xticks=[], yticks=[], frame_on=False)
        spaced = functional.pad(images, (0, 1), value=1.0)
        axes.imshow(
            torch.cat(list(spaced), dim=2).expand(3, -1, -1).permute(1, 2, 0), interpolation="nearest"
        )
        axes.set_ylabel(label, rotation=0, ha="right", va="center", fontsize=9)
    return figure
