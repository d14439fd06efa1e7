"""Plots that draw on the axes they are given, and return them.

Each takes a metric of a result, or a plain [seed, step] array with `steps`. Without `ax` a plot
gets a figure of its own, which `ax.figure.savefig(path)` saves. Bands are 95% intervals.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from jaxgtd.analysis import drawing
from jaxgtd.analysis.cells import as_errors, as_number, as_numbers, at, describe, show
from jaxgtd.analysis.comparisons import with_scales
from jaxgtd.analysis.curves import (
    Curve,
    check_criterion,
    curves_of,
    grouped,
    is_logarithmic,
    sensitivity_curves,
    values_of,
)
from jaxgtd.analysis.drawing import EXACT, Frame
from jaxgtd.analysis.references import as_reference
from jaxgtd.analysis.styles import Styles, literal, mark_log
from jaxgtd.errors import InputError, suggestion
from jaxgtd.sweeps.names import REWARDS

__all__ = ["plot_curves", "plot_heat_map", "plot_ratio", "plot_sensitivity"]

MOST_CURVES = 200


def plot_curves(
    errors: Any,
    ax: Axes | None = None,
    *,
    steps: Any = None,
    label: str | None = None,
    slopes: Sequence[float] = (),
    prediction: Any = None,
    references: Mapping[str, Any] | None = None,
    log: bool = True,
) -> Axes:
    """Draw each cell's mean against the step.

    Args:
        label: A name for the legend, to tell these curves from those of another call.
        slopes: Exponents to draw as guides beside the end of the curves.
        prediction: The exact mean, drawn as circles.
        references: Named curves to draw as they are, such as a bound. Each of them, and
            `prediction`, is a function of T, an array over the checkpoints or a `DataArray`.
        log: Whether the axes are logarithmic. A metric that can be negative never is.
    """
    errors = as_errors(errors, steps)
    exponents = [as_number(s, "slopes") for s in np.atleast_1d(as_numbers(slopes, "slopes"))]
    named = {**({} if prediction is None else {EXACT: prediction}), **(references or {})}
    overlays = {show(name): as_reference(curve, errors, name) for name, curve in named.items()}
    curves = [
        replace(
            c, overlays={k: np.broadcast_to(at(v, c.index), c.x.shape) for k, v in overlays.items()}
        )
        for c in _curves(errors)
    ]
    log_y = log and is_logarithmic(errors.name, curves)
    frame = Frame("updates", _name(errors), log and bool(curves[0].x.any()), log_y)
    ax = _draw(ax, curves, frame._replace(reward=errors.name in REWARDS), label)
    for exponent in exponents:
        _guide(ax, curves, exponent)
    return ax


def plot_ratio(
    errors: Any,
    reference: Any,
    ax: Axes | None = None,
    *,
    steps: Any = None,
    label: str | None = None,
) -> Axes:
    """Draw each cell's mean over `reference`, as `ratio_to` takes it. Flat means the same order."""
    errors = as_errors(errors, steps)
    references = as_reference(reference, errors)
    curves = [curve.over(at(references, curve.index)) for curve in _curves(errors)]
    frame = Frame("updates", f"{_name(errors)} / reference", bool(curves[0].x.any()))
    return _draw(ax, curves, frame, label)


def plot_sensitivity(
    errors: Any,
    ax: Axes | None = None,
    *,
    steps: Any = None,
    scales: Any = None,
    criterion: str = "final",
    label: str | None = None,
    log: bool = True,
) -> Axes:
    """Draw the score against the step size. The arguments are those of `best_step_size`."""
    errors, scale = with_scales(errors, steps, scales)
    check_criterion(criterion)
    curves = _curves(errors)
    lines = sensitivity_curves(curves, scale, criterion)
    score = drawing.score_label(_name(errors), criterion)
    log_x, log_y = all(line.x[0] > 0 for line in lines), is_logarithmic(errors.name, curves)
    frame = Frame("step size (scale)", score, log_x, log and log_y, points=True)
    return _draw(ax, lines, frame._replace(reward=errors.name in REWARDS), label)


def plot_heat_map(
    errors: Any,
    x: str,
    y: str,
    ax: Axes | None = None,
    *,
    steps: Any = None,
    criterion: str = "final",
) -> Axes:
    """Draw the score over the axes `x` and `y`. A plain array's are `axis_0` and `axis_1`."""
    errors = as_errors(errors, steps)
    check_criterion(criterion)
    curves = _curves(errors)
    values = values_of(curves)
    for name in (x, y):
        if name not in values:
            raise InputError(f'errors has no axis "{name}". {suggestion(name, values)}')
    curves = [curve for curve in curves if x in curve.labels and y in curve.labels]
    groups = grouped(curves, x, y)
    if x == y or not groups:
        raise InputError(f'No cell has two different settings "{x}" and "{y}".')
    if len(groups) > 1:
        raise InputError(
            f"A heat map shows two axes, and errors has more. Select one value of each of the"
            f" others, such as {describe(groups[0][0])}."
        )
    ax = ax or _new_axes()
    scale = drawing.colour_scale(curves, criterion, is_logarithmic(errors.name, curves))
    drawing.draw_heat(ax, curves, {x: values[x], y: values[y]}, criterion, scale)
    ax.set(xlabel=literal(show(x)), ylabel=literal(show(y)))
    label = drawing.heat_label(_name(errors), curves, criterion)
    bar = ax.figure.colorbar(scale, ax=ax, label=label)
    if isinstance(scale.norm, LogNorm):
        mark_log(bar.ax.yaxis)
    return ax


def _new_axes() -> Axes:
    return Figure(figsize=(7.5, 4.5), layout="constrained").add_subplot()


def _name(errors: xr.DataArray) -> str:
    return "error" if errors.name is None else show(errors.name)


def _curves(errors: xr.DataArray) -> list[Curve]:
    if curves := curves_of(errors, skip_nan=errors.name in REWARDS):
        return curves
    raise InputError("Every value of errors is NaN, so there is nothing to draw.")


def _draw(ax: Axes | None, curves: list[Curve], frame: Frame, label: str | None) -> Axes:
    if len(curves) > MOST_CURVES:
        raise InputError(
            f"{len(curves):,} curves cannot be read in one plot. Select {MOST_CURVES} at most."
        )
    own, ax = ax is None, ax or _new_axes()
    if label is not None:
        curves = [replace(curve, note=show(label)) for curve in curves]
    earlier = ax.get_legend()
    entries = [h for h in earlier.legend_handles if h is not None] if earlier else []
    styles = Styles(curves, first=sum(line.get_label() == drawing.MEAN for line in ax.lines))
    limits = drawing.y_limits(curves, frame, drawing.noted(curves, styles))
    if ax.has_data():
        limits = min(limits[0], ax.get_ylim()[0]), max(limits[1], ax.get_ylim()[1])
    drawing.draw_curves(ax, curves, styles, frame, limits)
    ax.set(xlabel=literal(frame.x_label), ylabel=literal(frame.y_label))
    named = {entry.get_label(): entry for entry in [*entries, *drawing.legend_of(curves, styles)]}
    if named:
        beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        place = beside if own or len(named) > 6 else {}
        ax.legend(handles=list(named.values()), fontsize=8, handlelength=2.6, **place)
    return ax


def _guide(ax: Axes, curves: list[Curve], exponent: float) -> None:
    """Draw T^exponent over the later steps, just above the curve that is nearest to that slope."""
    steps = curves[0].x
    if np.count_nonzero(steps) < 2:
        return
    late = np.flatnonzero(steps >= min(np.sqrt(steps[steps > 0][0] * steps[-1]), steps[-2]))
    x, shape = steps[late], (steps[late] / steps[-1]) ** exponent
    means = [c.mean[late] for c in curves]
    ratios = [mean / shape for mean in means if ((mean > 0) & (mean < drawing.HUGE)).all()]
    if ratios:
        nearest = min(ratios, key=lambda ratio: np.ptp(np.log(ratio)))
        y, middle = 1.6 * np.median(nearest) * shape, len(x) // 2
        ax.plot(x, y, color="0.35", linewidth=0.9, linestyle="--")
        offset: dict[str, Any] = {"xytext": (3, 3), "textcoords": "offset points"}
        ax.annotate(f"slope {exponent:g}", (x[middle], y[middle]), size=8, color="0.25", **offset)
