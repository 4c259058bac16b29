"""Plots of accuracy and loss weights by epoch."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

History = Sequence[Mapping[str, Any]]  # a run's record of each epoch
Quantity = Literal["accuracy", "level_weights"]

# For each quantity: the axis label, the factor on its values, and each record field with its line style.
_QUANTITIES: dict[str, tuple[str, int, dict[str, Literal["-", "--"]]]] = {
    "accuracy": ("accuracy, %", 100, {"train_accuracy": "-", "val_accuracy": "--"}),
    "level_weights": ("weight in the loss", 1, {"level_weights": "-"}),
}
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # or a level called $x$ would be typeset
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e8eb",
}
_PANELS_IN_A_ROW = 3
_MARKED_EPOCHS = 20


def plot_by_epoch(
    histories: Mapping[str, History], quantity: Quantity, *, panels: Literal["run", "level"] = "run"
) -> Figure:
    """A panel for each run with a line for each level, or a panel for each level with a line for each run.

    Args:
        histories: by label, the lines of a run's history.jsonl. At least one run must have an epoch.
        quantity: "accuracy" or "level_weights".
        panels: whether a panel shows a "run" or a "level".

    Returns:
        A matplotlib figure.

    Example:
        >>> history = [{"epoch": 1, "train_accuracy": {"kind": 0.5}}]
        >>> plot_by_epoch({"photos": history}, "accuracy").axes[0].get_title()
        'photos'
    """
    axis_label, factor, fields = _QUANTITIES[quantity]
    curves: dict[tuple[str, str, str], dict[int, float]] = {}
    for run, history in histories.items():
        for record in history:
            for field in fields:
                for level, value in (record.get(field) or {}).items():
                    if value is not None:
                        panel, line = (run, level) if panels == "run" else (level, run)
                        curves.setdefault((panel, line, field), {})[record["epoch"]] = factor * value
    if not curves:
        raise ValueError(f"no history holds an epoch's {quantity}")
    titles, lines, drawn_fields = (list(dict.fromkeys(names)) for names in zip(*curves, strict=True))

    with rc_context(_STYLE):
        figure, axes = _grid(titles, axis_label, share_y=panels == "run")
        for (panel, line, field), points in curves.items():
            axes[panel].plot(
                list(points),
                list(points.values()),
                color=f"C{lines.index(line)}",
                linestyle=fields[field],
                marker="o" if len(points) <= _MARKED_EPOCHS else "",
                markersize=3,
            )
        handles = [Line2D([], [], color=f"C{number}") for number in range(len(lines))]
        if "val_accuracy" in drawn_fields:
            handles += [Line2D([], [], color="grey", linestyle=style) for style in fields.values()]
            lines += ["training", "validation"]
        figure.legend(handles, lines, loc="outside right upper", frameon=False)
    return figure


def _grid(titles: Sequence[str], axis_label: str, share_y: bool) -> tuple[Figure, dict[str, Axes]]:
    columns = min(len(titles), _PANELS_IN_A_ROW)
    rows = -(-len(titles) // columns)
    figure = Figure(figsize=(2.2 + 3.1 * columns, 2.9 * rows), layout="constrained")
    axes: dict[str, Axes] = {}
    for position, title in enumerate(titles):
        first = next(iter(axes.values()), None)
        axes[title] = panel = figure.add_subplot(
            rows, columns, position + 1, sharey=first if share_y else None
        )
        panel.set(title=title, xlabel="epoch", ylabel="" if position % columns else axis_label)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure, axes
