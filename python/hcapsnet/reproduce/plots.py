"""The papers' pictures: accuracy and loss weights by epoch, and inputs beside reconstructions."""

import io
from collections.abc import Mapping
from dataclasses import replace

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional

from hcapsnet.data import Split, load_test_split
from hcapsnet.report import plot_by_epoch
from hcapsnet.reproduce.catalogue import TABLES
from hcapsnet.reproduce.layers import describe_layers
from hcapsnet.reproduce.study import Study
from hcapsnet.runs.classifier import load
from hcapsnet.runs.folder import RunFolder
from hcapsnet.runs.outputs import write_atomically


def illustrate(study: Study, name: str, dataset: str) -> list[str]:
    """Write pictures of each finished row's lowest seed, and return Markdown to go below the table."""
    table = TABLES[name]
    runs = {row: seeds[min(seeds)] for row in table.rows if (seeds := study.finished(dataset, row))}
    if not runs:
        return []
    histories = {row: folder.read_history() for row, folder in runs.items()}
    drawn, paragraphs = {"accuracy": plot_by_epoch(histories, "accuracy")}, []
    if table.shows_reconstructions:
        examples = _examples(study, dataset, next(iter(runs.values())))
        drawn["reconstructions"] = _rows_of_images(_reconstructions(examples, runs))
        paragraphs += describe_layers(examples, runs) if table.shows_layers else []
    changing = {
        row: history
        for row, history in histories.items()
        if any(record["level_weights"] != history[0]["level_weights"] for record in history)
    }
    if changing:
        drawn["loss-weights"] = plot_by_epoch(changing, "level_weights")
    for kind, figure in drawn.items():
        content, file = io.BytesIO(), f"{name}-{dataset}-{kind}.png"
        figure.savefig(content, format="png", bbox_inches="tight")
        write_atomically(study.out / file, content.getbuffer())
        paragraphs.append(f"![{kind}]({file})")
    return paragraphs


def _examples(study: Study, dataset: str, run: RunFolder) -> Split:
    """One test image of each class."""
    config = run.read_config()
    folder = study.data_options(dataset).data_dir or config.data.options.data_dir
    options = replace(config.data.options, data_dir=folder, test_limit=config.hierarchy.sizes[-1])
    return load_test_split(dataset, options, config.hierarchy, config.image_shape, trained_on=True)[0]


@torch.no_grad()
def _reconstructions(examples: Split, runs: Mapping[str, RunFolder]) -> dict[str, Tensor]:
    """The images, and what each run draws from the capsule of its answer."""
    pixels = examples.images(range(len(examples)))
    rows = {"input": pixels / 255}
    for row, run in runs.items():
        model = load(run.path, "cpu").model
        output = model(model.standardise(pixels))
        mask = functional.one_hot(output.scores[-1].argmax(1), output.capsules[0].shape[1])
        if (drawn := model.reconstruct(output.capsules, [mask])) is not None:
            rows[row] = drawn
    return rows


def _rows_of_images(rows: Mapping[str, Tensor]) -> Figure:
    figure = Figure(figsize=(7.5, 0.1 + 0.6 * len(rows)), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.01, hspace=0)  # type: ignore[union-attr, call-arg]
    for position, (label, images) in enumerate(rows.items(), 1):
        axes = figure.add_subplot(len(rows), 1, position, xticks=[], yticks=[], frame_on=False)
        spaced = functional.pad(images, (0, 1), value=1.0)
        axes.imshow(
            torch.cat(list(spaced), dim=2).expand(3, -1, -1).permute(1, 2, 0).numpy(), interpolation="nearest"
        )
        axes.set_ylabel(label, rotation=0, ha="right", va="center", fontsize=9)
    return figure
