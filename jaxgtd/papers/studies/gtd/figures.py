"""What the study's figures share."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxgtd.analysis import mean_curve
from jaxgtd.analysis.plots import canvas
from jaxgtd.analysis.plots.styles import COLOURS

GUIDE: dict[str, Any] = {"color": "0.2", "linestyle": "--", "linewidth": 1.1}
FIRST_STEP = 10
FONT = canvas.FONT


def panels(rows: int, columns: int, **options: Any) -> tuple[Figure, Any]:
    """Return a figure of panels with both axes logarithmic."""
    figure, axes = canvas.panels(rows * columns, canvas.Size(), columns, **options)
    for ax in axes:
        canvas.dress(ax, log_x=True, log_y=True)
    return figure, np.array(axes).reshape(rows, columns).squeeze()[()]


def draw(ax: Axes, curve: xr.DataArray, **style: Any) -> None:
    """Draw a curve over `step`, with markers if each point is a run of its own."""
    curve = curve.sel(step=slice(FIRST_STEP, None))
    marks: dict[str, Any] = {"marker": "o", "markersize": 3.5} if curve.size < 8 else {}
    ax.plot(curve["step"].values, curve.values, **({} if "linestyle" in style else marks), **style)


def draw_mean(ax: Axes, errors: xr.DataArray, color: str, **style: Any) -> None:
    """Draw one cell's mean, with its 95% band."""
    band = mean_curve(errors.sel(step=slice(FIRST_STEP, None)))
    ends = band["low"].values, band["high"].values
    ax.fill_between(band["step"].values, *ends, color=color, alpha=0.2, linewidth=0)
    draw(ax, band["mean"], color=color, **style)


def learners(runs: xr.Dataset) -> Iterator[tuple[xr.Dataset, dict[str, Any]]]:
    """Yield each learner's runs on policy and off, with its colour and label."""
    colours = iter(COLOURS)
    for name in runs["algorithm"].values:
        for place, policy in enumerate(("on", "off")):
            style = {"color": next(colours), "label": f"{name.upper()}, {policy} policy"}
            yield runs.sel(algorithm=name).isel(off_policy=place), style
