"""One self-contained HTML page about a run, or about several side by side."""

from hcapsnet.report.curves import plot_by_epoch
from hcapsnet.report.page import write_report

__all__ = ["plot_by_epoch", "write_report"]
