"""Curves and heat maps on one set of axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jaxgtd.analysis.cells import show
from jaxgtd.analysis.curves import Curve
from jaxgtd.analysis.styles import Styles, handle, literal, mark_log

EXACT, ASYMPTOTE = "exact prediction", "asymptotic prediction"
MEAN = "_mean"  # marks a cell's line, so that a later plot on the same axes takes other colours
ALARM = "#A63603"
HUGE = 1e100  # matplotlib's transforms overflow on runs that are about to diverge


class Frame(NamedTuple):
    """What a plot's axes show."""

    x_label: str
    y_label: str
    log_x: bool = True
    log_y: bool = True
    points: bool = False  # mark every x: each is a setting, not a moment of one run
    level: float | None = None  # a horizontal line to compare with
    reward: bool = False  # a curve that climbs is then no blow-up


def y_limits(curves: Sequence[Curve], frame: Frame, lost: int = 0) -> tuple[float, float]:
    """Return limits that hold every curve, except the top of one that blows up.

    They leave room at the bottom for a note on `lost` curves with diverged runs.
    """

    def visible(curve: Curve, y: Any) -> Any:
        keep = (np.abs(y) < HUGE) & ((curve.x > 0) | (not frame.log_x))
        return y[keep & ((y > 0) | (not frame.log_y))]

    means = [(mean, curve) for curve in curves if len(mean := visible(curve, curve.mean))]
    if not means:
        return (0.1, 10.0) if frame.log_y else (0.0, 1.0)
    values = np.concatenate([mean for mean, _ in means])
    low, high = values.min(), values.max()
    # Curves start at the first checkpoint or the smallest step. Far above that is a blow-up.
    starts = np.array([mean[0] for mean, _ in means])
    usual = starts[starts <= 10 * np.quantile(starts, 0.25, method="lower")].max(initial=0.0)
    if usual > 0 and not (frame.reward or any(curve.signed for curve in curves)):
        if frame.log_y:
            usual = max(usual, frame.level or 0)
            calm = [m.max() for m, c in means if not c.diverged and m[-1] < 1e3 * usual]
            high = min(high, 1e6 * usual, max(10 * usual, *calm) if calm else np.inf)
            high = max(high, *(mean.min() for mean, _ in means if frame.points), low)
        elif high > 3 * usual and (
            np.array([m[-1] < m[0] for m, _ in means]).any() or frame.points
        ):
            high = max(1.5 * usual, values[values <= 3 * usual].max())
    for curve in curves:
        for name, overlay in curve.overlays.items():
            if len(shown := visible(curve, overlay)):
                low = min(low, max(shown[-1], values.min() / 30))
                high = max(high, shown.min() * (1 if name in (EXACT, ASYMPTOTE) else 10))
    if frame.level is not None:
        low, high = min(low, frame.level / 1.2), max(high, frame.level * 1.2)
    room = 0.09 * (1 + min(lost, 4)) if lost else 0.0
    if frame.log_y:
        low = max(low, high * 1e-20)
        margin = max((high / low) ** 0.06, 1.1)
        return low / margin / (high / low) ** room, high * margin
    margin = 0.07 * ((high - low) or abs(high) or 1.0)
    return low - margin - room * (high - low), high + margin


def noted(curves: Sequence[Curve], styles: Styles) -> int:
    """Return how many curves the note on diverged runs will cover."""
    return 0 if styles.plain else sum(curve.diverged > 0 for curve in curves)


def draw_curves(
    ax: Axes, curves: Sequence[Curve], styles: Styles, frame: Frame, limits: tuple[float, float]
) -> None:
    """Draw each curve with its band and overlays, and say how many runs diverged."""
    for log, axis, set_scale in (
        (frame.log_x, ax.xaxis, ax.set_xscale),
        (frame.log_y, ax.yaxis, ax.set_yscale),
    ):
        if log:
            set_scale("log")
            mark_log(axis)
        else:
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    ax.set_ylim(*limits)
    ax.grid(color="0.9", linewidth=0.6)
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    if frame.level is not None:
        ax.axhline(frame.level, color="black", linewidth=0.8)
    floor = 1 / HUGE if frame.log_y else -HUGE
    for number, curve in enumerate(curves):
        keep = (curve.x > 0) | (not frame.log_x)
        x, style = curve.x[keep], dict(styles.of(curve))
        mean, low, high = np.where(np.isfinite(curve.band), curve.band, np.nan)[:, keep]
        mean = np.where(mean > floor, mean.clip(max=HUGE), np.nan)
        if frame.points or np.isfinite(mean).sum() == 1:
            style = {"marker": "o", **style, "markersize": 3.5, "markevery": None}
        colour = style["color"]
        ax.plot(x, mean, linewidth=1.5, label=MEAN, **style)
        # The band of a mean that has left the top would still reach down across the whole plot.
        low, high = (np.where(mean < limits[1], y.clip(floor, HUGE), np.nan) for y in (low, high))
        if len(x) == 1:
            ax.vlines(x, low, high, color=colour)
        else:
            ax.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
        if curve.diverged and len(lost := x[np.isinf(curve.mean[keep])]):
            lost = lost if frame.points else lost[:1]
            heights = [0.97 - 0.035 * (number % 8) * frame.points] * len(lost)
            top = ax.get_xaxis_transform()
            ax.plot(lost, heights, "x", color=colour, transform=top, markeredgewidth=1.5)
        for name, overlay in curve.overlays.items():
            y = np.where((overlay > floor) & (overlay < HUGE), overlay, np.nan)[keep]
            ax.plot(x, y, **_overlay_style(name, list(curve.overlays), colour, len(x)))
    _note_diverged(ax, curves, styles)
    if not styles.plain and any(curve.note for curve in curves):
        notes = [literal(f"{styles.name(curve)}: {curve.note}", 36, 1) for curve in curves[:8]]
        ax.text(0.98, 0.98, "\n".join(notes), transform=ax.transAxes, ha="right", va="top", size=8)


def _overlay_style(name: str, names: list[str], colour: Any, points: int) -> dict[str, Any]:
    every = slice(None, None, -max(1, points // 14))
    if name == EXACT:
        circles = {"marker": "o", "markersize": 3.5, "fillstyle": "none", "markeredgewidth": 0.7}
        return {"color": "black", "linestyle": "none", "markevery": every, **circles}
    if name == ASYMPTOTE:
        return {"color": "black", "linestyle": ":", "linewidth": 0.9, "marker": "_" * (points == 1)}
    marker = "v<>1*"[[k for k in names if k not in (EXACT, ASYMPTOTE)].index(name) % 5]
    return {
        "color": colour,
        "linewidth": 0.7,
        "marker": marker,
        "markersize": 4,
        "markevery": every,
    }


def legend_of(curves: Sequence[Curve], styles: Styles) -> list[Line2D]:
    """Return the legend's entries: the cells' styles, then whatever is drawn over them."""
    overlays = {
        name: handle(name, **_overlay_style(name, list(curve.overlays), "0.3", 2))
        for curve in curves
        for name, overlay in curve.overlays.items()
        if np.isfinite(overlay).any()
    }
    entries = [*styles.legend, *overlays.values()]
    if any(curve.diverged and np.isinf(curve.mean).any() for curve in curves):
        entries.append(handle("a run diverged", color="0.3", marker="x", linestyle="none"))
    return entries


def _note_diverged(ax: Axes, curves: Sequence[Curve], styles: Styles) -> None:
    lost = [curve for curve in curves if curve.diverged]
    if not lost or styles.plain:  # a plain legend has the counts
        return
    lines = ["diverged runs"]
    for curve in lost[: 4 if len(lost) <= 4 else 3]:
        lines.append(f"{curve.diverged}/{curve.seeds}  {literal(styles.name(curve), 32, 1)}")
    if rest := lost[len(lines) - 1 :]:
        diverged, seeds = sum(c.diverged for c in rest), sum(c.seeds for c in rest)
        lines.append(f"{diverged}/{seeds}  in {len(rest)} more")
    box = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 1.5}
    ax.text(0.02, 0.02, "\n".join(lines), transform=ax.transAxes, size=8, color=ALARM, bbox=box)


def colour_scale(curves: Sequence[Curve], criterion: str, log: bool) -> ScalarMappable:
    """Return the colours of a heat map. A cell that blew up does not stretch them."""
    scores = np.array([curve.scores[criterion][0] for curve in curves])
    scores = scores[(np.abs(scores) < HUGE) & ((scores > 0) | (not log))]
    low, high = (scores.min(), scores.max()) if len(scores) else (1.0, 1.0)
    if log:
        high = min(high, 1e3 * np.quantile(scores, 0.5, method="lower")) if len(scores) else high
        norm: Normalize = LogNorm(low, max(high, low * 1.1), clip=True)
    else:
        norm = Normalize(low, high if high > low else low + 1)
    return ScalarMappable(norm, colormaps["viridis"])


def draw_heat(
    ax: Axes,
    curves: Sequence[Curve],
    grid: dict[str, list[Any]],
    criterion: str,
    scale: ScalarMappable,
) -> None:
    """Draw each cell's score over a grid of two settings. Diverged cells are grey, and counted."""
    x, y = grid
    columns, rows = _ordered(grid[x]), _ordered(grid[y])
    image = np.ones((len(rows), len(columns), 4))
    roomy = len(columns) <= 8 and len(rows) <= 12
    for curve in curves:
        row, column = rows.index(curve.labels[y]), columns.index(curve.labels[x])
        score = curve.scores[criterion][0]
        text, ink = f"{score:.2g}".replace("e-0", "e-").replace("e+0", "e"), "black"
        if curve.diverged or not np.isfinite(score):
            image[row, column, :3] = 0.85
            if curve.diverged:
                text, ink = "×" + f"\n{curve.diverged}" * roomy, ALARM
        else:
            shade = np.ravel(scale.norm(np.clip(score, scale.norm.vmin, scale.norm.vmax)))[0]
            image[row, column], ink = scale.cmap(shade), "white" if shade < 0.6 else "black"
        if roomy or (curve.diverged and len(curves) <= 400):
            ax.text(column, row, text, ha="center", va="center", size=7.5, color=ink)
    ax.pcolormesh(np.arange(len(columns) + 1) - 0.5, np.arange(len(rows) + 1) - 0.5, image)
    for axis, values, most in ((ax.xaxis, columns, 6), (ax.yaxis, rows, 10)):
        ticks = range(0, len(values), -(-len(values) // most))
        texts = [f"{v:.3g}" if isinstance(v, float) else show(v) for v in values]
        axis.set_ticks(ticks, [literal(texts[tick], 10) for tick in ticks])


def _ordered(values: list[Any]) -> list[Any]:
    return values if any(isinstance(value, str) for value in values) else sorted(values)


def heat_label(name: str, curves: Sequence[Curve], criterion: str) -> str:
    """Return the label of a heat map's colour bar."""
    diverged = sum(curve.diverged for curve in curves)
    note = f"\n× in grey: {diverged:,} diverged runs in all" if diverged else ""
    return literal(score_label(name, criterion), 40) + note


def score_label(name: str, criterion: str) -> str:
    return f"final {name}" if criterion == "final" else f"{name}, averaged over checkpoints"
