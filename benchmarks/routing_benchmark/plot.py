"""The times of forward + backward as a picture."""

from argparse import Namespace

from harness.case import OURS, TRAINING
from harness.machine import describe
from harness.measure import Row
from harness.tables import number
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BARS = (
    ("broadcast matmul", ("broadcast",), "#d4d4d4"),
    ("eager einsum", ("einsum",), "#9a9a9a"),
    ("best torch.compile", ("compiled-einsum", "compiled-factored"), "#e69f00"),
    (OURS, (OURS,), "#0072b2"),
)


def plot_times(rows: list[Row], arguments: Namespace) -> list[str]:
    """Draw a panel for each precision, and return the Markdown that shows the picture, if there is one."""
    rows = [
        row for row in rows if row.pass_name == TRAINING and row.seconds(OURS) and row.case.group != "random"
    ]
    rows = [row for row in rows if row.case.group != "awkward"] or rows  # those only if there are no others
    if not rows:
        return []
    precisions = list(dict.fromkeys(row.precision for row in rows))
    height = 1.6 + 0.62 * len({row.case.name for row in rows})
    figure = Figure(figsize=(8 * len(precisions), height), layout="constrained")
    panels = figure.subplots(1, len(precisions), squeeze=False)[0]
    for axes, precision in zip(panels, precisions, strict=True):
        _draw_bars(axes, [row for row in rows if row.precision == precision])
        axes.set_xlabel(f"Forward + backward in {precision} (ms, log scale)")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(BARS), frameon=False)
    figure.suptitle(f"Dynamic routing on {describe(arguments.device)['hardware']}")
    figure.savefig(arguments.out / "routing.png", dpi=110)
    return ["![Time by shape](routing.png)"]


def _draw_bars(axes: Axes, rows: list[Row]) -> None:
    for index, (label, contenders, colour) in enumerate(BARS):
        if times := {place: time for place, row in enumerate(rows) if (time := row.seconds(*contenders))}:
            places = [place + 0.21 * (index - 1.5) for place in times]
            bars = axes.barh(places, [1e3 * time for time in times.values()], 0.2, color=colour, label=label)
            texts = [
                f"{number(time, 1e3)} ms" if label == OURS else f"{number(rows[place].speedup(*contenders))}×"
                for place, time in times.items()
            ]
            axes.bar_label(bars, texts, padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row.case.name for row in rows])
    axes.set_xscale("log")
    axes.margins(x=0.12, y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
