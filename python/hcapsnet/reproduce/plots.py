"""What goes below a table: the papers' plots of accuracy and loss weights by epoch."""

import io

from hcapsnet.report import plot_by_epoch
from hcapsnet.reproduce.catalogue import TABLES
from hcapsnet.reproduce.layers import describe_layers
from hcapsnet.reproduce.study import Study
from hcapsnet.runs.outputs import write_atomically


def illustrate(study: Study, name: str, dataset: str) -> list[str]:
    """Write pictures of each finished row's lowest seed, and return Markdown to go below the table."""
    table = TABLES[name]
    runs = {row: seeds[min(seeds)] for row in table.rows if (seeds := study.finished(dataset, row))}
    if not runs:
        return []
    histories = {row: folder.read_history() for row, folder in runs.items()}
    drawn, paragraphs = {"accuracy": plot_by_epoch(histories, "accuracy")}, []
    if table.shows_layers:
        paragraphs += describe_layers(runs, study.data_options(dataset).data_dir)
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
