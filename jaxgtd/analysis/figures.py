"""The figures that are saved with a result."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from jaxgtd.analysis import drawing
from jaxgtd.analysis.cells import (
    SCALES,
    as_errors,
    at,
    describe,
    is_number,
    metrics_of,
    scale_name,
    show,
    steps_of,
)
from jaxgtd.analysis.curves import (
    Curve,
    best_of,
    curves_of,
    grouped,
    is_logarithmic,
    sensitivity_curves,
    values_of,
    without,
)
from jaxgtd.analysis.drawing import ASYMPTOTE, EXACT, Frame
from jaxgtd.analysis.styles import Styles, literal, mark_log, panels_of, spread
from jaxgtd.analysis.summary import PREDICTIONS, in_order
from jaxgtd.errors import InputError, suggestion
from jaxgtd.sweeps.names import REWARDS

FORMATS = ("png", "pdf", "svg")
PANELS = 12
# Margins in inches. A fixed layout draws a figure once; matplotlib's automatic ones draw it twice.
LEFT, RIGHT, BOTTOM, TOP, GAP = 1.1, 2.6, 0.6, 0.45, 0.2


def draw_result(
    result: xr.Dataset, folder: str | os.PathLike[str], format: str = "png"
) -> list[Path]:
    """Save the figures that suit `result` in `folder`, and return their paths.

    Each metric gets its curves. `ratio_to_prediction`, `sensitivity`, `learning_curves` and
    `heat_map` are drawn where the result has what they need.
    """
    if format not in FORMATS:
        raise InputError(f'Figures cannot be saved as "{format}". {suggestion(format, FORMATS)}')
    Path(folder).mkdir(parents=True, exist_ok=True)
    # With no date inside, the same result gives the same file.
    options: dict[str, dict[str, Any]] = {
        "png": {"dpi": 110, "pil_kwargs": {"compress_level": 3}},
        "pdf": {"metadata": {"CreationDate": None}},
        "svg": {"metadata": {"Date": None}},
    }
    paths: dict[str, Path] = {}
    for name, figure in _figures(in_order(result)):
        stem = re.sub(r"[^\w-]", "_", name)[:60]
        while stem.casefold() in paths:
            stem += "_"
        paths[stem.casefold()] = path = Path(folder) / f"{stem}.{format}"
        figure.savefig(path, **options[format])
    return list(paths.values())


def _figures(result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
    metrics = {name: curves for name in metrics_of(result) if (curves := _curves(result, name))}
    log_x = bool(steps_of(result).any())
    for name, curves in metrics.items():
        frame = Frame("updates", show(name), log_x, is_logarithmic(name, curves))
        if name in REWARDS:
            frame = frame._replace(log_x=log_x and not _evenly_spaced(result), reward=True)
        yield name, _curve_figure(curves, frame, curves[0].seeds)
    if not metrics:
        return
    if ratios := [ratio for curve in metrics.get("squared_error", []) for ratio in _ratio(curve)]:
        frame = Frame("updates", "squared_error / prediction", log_x, level=1.0)
        yield "ratio_to_prediction", _curve_figure(ratios, frame, ratios[0].seeds)
    leading = max(metrics, key=lambda name: len(metrics[name]))
    yield from _comparisons(result, leading, metrics[leading])


def _comparisons(
    result: xr.Dataset, metric: str, curves: list[Curve]
) -> Iterator[tuple[str, Figure]]:
    values, scale, even = values_of(curves), scale_name(result[metric]), _evenly_spaced(result)
    criterion, log = "mean" if even else "final", is_logarithmic(metric, curves)
    score = drawing.score_label(show(metric), criterion)
    numeric = [k for k, seen in values.items() if len(seen) > 1 and all(map(is_number, seen))]
    swept = scale in numeric and len(grouped(curves, scale)) < len(curves)
    if scale and swept:
        lines = sensitivity_curves(curves, scale, criterion)
        positive = all(line.x[0] > 0 for line in lines)
        # A linear axis is the custom, but it would lose a learner that is far worse than the rest.
        bests = [line.mean.min() for line in lines if np.isfinite(line.mean.min())]
        log_y = log and bool(not even or max(bests, default=0) > 5 * min(bests, default=0))
        frame = Frame("step size (scale)", score, positive, log_y, True, reward=metric in REWARDS)
        yield "sensitivity", _curve_figure(lines, frame, curves[0].seeds)
    if ("case" in values or "algorithm" in values) and (swept or even):
        best = [best_of(group, criterion, metric in REWARDS) for _, group in grouped(curves, scale)]
        best = [_as_chosen(curve, scale) for curve in best]
        frame = Frame("updates", show(metric), not even, log and not even, reward=metric in REWARDS)
        note = f"each at its best step size, by {score}" if swept else ""
        yield "learning_curves", _curve_figure(best, frame, best[0].seeds, note)
    if len(numeric) > 1:
        x, y = sorted(numeric, key=lambda name: (name not in SCALES, -len(values[name])))[:2]
        cells = [curve for curve in curves if x in curve.labels and y in curve.labels]
        if len(grouped(cells, x, y)) * 4 <= len(cells):
            yield "heat_map", _heat_figure(cells, x, y, show(metric), criterion, log)


def _curves(result: xr.Dataset, metric: str) -> list[Curve]:
    overlays = {}
    if metric == "squared_error":
        named = zip((EXACT, ASYMPTOTE), PREDICTIONS, strict=True)
        overlays = {label: result[name] for label, name in named if name in result}
    for name, bound in result.data_vars.items():
        if str(name).startswith("bound_") and bound.attrs.get("metric") == metric:
            vacuous = " (vacuous)" if np.any(bound.attrs.get("vacuous", 0)) else ""
            overlays[show(bound.attrs.get("long_name", name)) + vacuous] = bound
    curves = []
    for curve in curves_of(as_errors(result[metric]), skip_nan=True):
        drawn = {k: np.broadcast_to(at(v, curve.index), curve.x.shape) for k, v in overlays.items()}
        if "diverged_at" in result:
            diverged = int(np.count_nonzero(at(result["diverged_at"], curve.index)))
            curve = replace(curve, diverged=diverged)
        curves.append(replace(curve, overlays=drawn))
    return curves


def _ratio(curve: Curve) -> list[Curve]:
    """Return the curve over its exact prediction, or failing that its asymptote, if it has one."""
    reference = np.full(curve.x.shape, np.nan)
    for name in (EXACT, ASYMPTOTE):
        reference = np.where(np.isnan(reference), curve.overlays.get(name, np.nan), reference)
    return [curve.over(reference)] if (np.isfinite(reference) & (reference > 0)).any() else []


def _as_chosen(curve: Curve, scale: str | None) -> Curve:
    note = describe({name: value for name, value in curve.labels.items() if name == scale})
    return replace(curve, labels=without(curve.labels, scale), overlays={}, note=note)


def _seeds(count: int) -> str:
    return f"Mean of {count:,} seeds" if count > 1 else "One seed"


def _evenly_spaced(result: xr.Dataset) -> bool:
    # The last gap is short when the interval does not divide the number of steps.
    gaps = np.diff(steps_of(result))[:-1]
    return len(gaps) > 1 and bool(np.allclose(gaps, gaps[0]))


def _grid(
    titles: Sequence[str], x_label: str, y_label: str, note: str
) -> tuple[Figure, list[Axes]]:
    count = len(titles)
    columns = count if count <= 3 else 2 if count == 4 else 3 if count <= 9 else 4
    rows = -(-count // columns)
    wide, tall = (5.6, 4.0) if count == 1 else (3.9, 3.3) if count == 2 else (3.2, 2.5)
    heading = 0.45 if any(titles) else 0.0
    width = LEFT + columns * (wide + GAP) + RIGHT
    height = BOTTOM + rows * (tall + heading) + TOP
    figure, axes = Figure(figsize=(width, height)), []
    for number, title in enumerate(titles):
        row, column = divmod(number, columns)
        left, bottom = LEFT + column * (wide + GAP), BOTTOM + (rows - 1 - row) * (tall + heading)
        ax = figure.add_axes((left / width, bottom / height, wide / width, tall / height))
        # A title with a position of its own saves matplotlib measuring every tick to place it.
        ax.set_title(literal(title, 40), size=10, y=1.0, pad=4)
        lowest = number + columns >= count
        ax.tick_params(labelsize=9, labelleft=column == 0, labelbottom=lowest)
        ax.set_xlabel(literal(x_label, 40) if lowest else "")
        ax.xaxis.set_label_coords(0.5, -0.32 / tall)
        ax.yaxis.set_label_coords(-0.72 / wide, 0.5)
        ax.set_ylabel(literal(y_label, int(tall * 12)) if column == 0 else "")
        axes.append(ax)
    figure.text(LEFT / width, 1 - 0.28 / height, literal(note, 120, 1), size=9, color="0.3")
    return figure, axes


def _curve_figure(curves: list[Curve], frame: Frame, seeds: int, note: str = "") -> Figure:
    panels, styles = panels_of(curves, PANELS)
    shown = [curve for _, group in panels for curve in group]
    notes = [_seeds(seeds), "95% band" * (seeds > 1), note]
    if len(shown) < len(curves):
        notes.append(f"{len(shown)} of {len(curves):,} curves shown")
    titles = [title for title, _ in panels]
    figure, axes = _grid(titles, frame.x_label, frame.y_label, "; ".join(filter(None, notes)))
    limits = drawing.y_limits(
        shown, frame, max(drawing.noted(group, styles) for _, group in panels)
    )
    x = np.concatenate([curve.x for curve in shown])
    x = x[x > 0] if frame.log_x else x
    for ax, (_, group) in zip(axes, panels, strict=True):
        drawing.draw_curves(ax, group, styles, frame, limits)
        if frame.log_x:
            margin = (x.max() / x.min()) ** 0.03 if x.max() > x.min() else 3.0
            ax.set_xlim(x.min() / margin, x.max() * margin)
        else:
            margin = 0.03 * (np.ptp(x) or 1.0)
            ax.set_xlim(x.min() - margin, x.max() + margin)
    _legend(figure, shown, styles)
    return figure


def _legend(figure: Figure, curves: Sequence[Curve], styles: Styles) -> None:
    if entries := drawing.legend_of(curves, styles):
        width, height = figure.get_size_inches()
        corner = 1 - (RIGHT + 0.1) / width, 1 - TOP / height
        size = 9 if len(entries) <= 16 else 7.5
        options: dict[str, Any] = {"frameon": False, "fontsize": size, "handlelength": 2.6}
        figure.legend(handles=entries, loc="upper left", bbox_to_anchor=corner, **options)


def _heat_figure(
    curves: list[Curve], x: str, y: str, metric: str, criterion: str, log: bool
) -> Figure:
    groups = grouped(curves, x, y)
    shown = spread(groups, 6)
    note = _seeds(curves[0].seeds)
    note += f"; {len(shown)} of {len(groups):,} maps shown" * (len(shown) < len(groups))
    figure, axes = _grid([describe(labels) for labels, _ in shown], show(x), show(y), note)
    cells = [curve for _, group in shown for curve in group]
    scale = drawing.colour_scale(cells, criterion, log)
    values = values_of(cells)
    for ax, (_, group) in zip(axes, shown, strict=True):
        drawing.draw_heat(ax, group, {x: values[x], y: values[y]}, criterion, scale)
    width, height = figure.get_size_inches()
    place = 1 - RIGHT / width, BOTTOM / height, 0.2 / width, min(height - BOTTOM - TOP, 4) / height
    bar = figure.colorbar(scale, cax=figure.add_axes(place))
    bar.set_label(drawing.heat_label(metric, cells, criterion))
    if isinstance(scale.norm, LogNorm):
        mark_log(bar.ax.yaxis)
    return figure
