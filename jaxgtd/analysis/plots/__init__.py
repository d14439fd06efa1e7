"""Figures. This is the only part of jaxgtd that imports matplotlib.

`save_figures` saves all that suit a result. Each `plot_` function draws on the axes that it is
given, and returns them. Without `ax` it makes a figure of its own, which
`ax.figure.savefig(path)` saves with its fonts embedded. Bands are 95% intervals.
matplotlib draws their texts itself, even under `text.usetex`.
"""

from jaxgtd.analysis.plots.figures import save_figures
from jaxgtd.analysis.plots.functions import (
    plot_contraction,
    plot_curves,
    plot_heat_map,
    plot_qq,
    plot_ratio,
    plot_sensitivity,
)

__all__ = [
    "plot_contraction",
    "plot_curves",
    "plot_heat_map",
    "plot_qq",
    "plot_ratio",
    "plot_sensitivity",
    "save_figures",
]
