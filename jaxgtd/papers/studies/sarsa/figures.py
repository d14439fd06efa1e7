"""The panels that the SARSA study's figures share."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxgtd import analysis
from jaxgtd.analysis.cells import labels_of
from jaxgtd.analysis.plots import canvas
from jaxgtd.analysis.plots.names import Names
from jaxgtd.analysis.plots.styles import COLOURS
from jaxgtd.papers.studies.sarsa.judging import cells

ERROR = "mean of ‖θ − θ*‖²"
PREDICTED: dict[str, Any] = {"linestyle": ":", "linewidth": 1.4}
BOUND: dict[str, Any] = {"linestyle": "-.", "linewidth": 0.9}


def panels(count: int) -> tuple[Figure, list[Axes]]:
    return canvas.panels(count, canvas.Size(height=3.0))


def frame(ax: Axes, title: str, x: str, y: str, log: str = "xy", legend: Any = "best") -> None:
    """Label a finished panel. `log` names its logarithmic axes, and `legend` a place or None."""
    canvas.dress(ax, "x" in log, "y" in log)
    ax.set(xlabel=x, ylabel=y)
    ax.set_title(title, size=canvas.FONT)
    named = dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
    if named and legend:
        look: dict[str, Any] = {"framealpha": 0.7, "edgecolor": "none", "loc": legend}
        ax.legend(named.values(), named, fontsize=canvas.FONT - 1, **look)


def band(ax: Axes, x: Any, numbers: Any, colour: str, label: str, **style: Any) -> None:
    """Draw values, with the two ends of their interval as a band."""
    value, low, high = numbers
    ax.plot(x, value, color=colour, label=label, **style)
    ax.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)


def curves(ax: Axes, errors: xr.DataArray, **style: Any) -> None:
    """Draw each cell's mean against the step."""
    for colour, labels, (_, cell) in zip(COLOURS, labels_of(errors), cells(errors), strict=False):
        mean = analysis.mean_curve(cell)
        numbers = [mean[name].values for name in ("mean", "low", "high")]
        band(
            ax,
            mean["step"],
            numbers,
            colour,
            Names({"scale": "scale"}).cell(labels) or "runs",
            **style,
        )


def overlay(ax: Axes, values: xr.DataArray, label: str, first: float = 0, **style: Any) -> None:
    """Draw a known curve for each cell, from step `first` on, in the cell's colour by default."""
    values = values.isel(step=values["step"] >= first).transpose(..., "step")
    for colour, row in zip(
        COLOURS, np.reshape(values.values, (-1, values.sizes["step"])), strict=False
    ):
        ax.plot(values["step"], row, label=label, **{"color": colour, **style})
