"""A score over a grid of two settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize

from jaxgtd.analysis.curves import Curve
from jaxgtd.analysis.plots.canvas import FONT
from jaxgtd.analysis.plots.drawing import HUGE
from jaxgtd.analysis.plots.names import Names, wrapped

_ALARM = "#A63603"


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
    names: Names,
) -> None:
    """Draw each cell's score over a grid of two settings. Diverged cells are grey, and counted."""
    x, y = grid
    columns, rows = _ordered(grid[x]), _ordered(grid[y])
    image = np.ones((len(rows), len(columns), 4))
    width, height = np.divide(ax.bbox.size, ax.figure.dpi)
    roomy = width / len(columns) > 0.4 and height / len(rows) > 0.2
    for curve in curves:
        row, column = rows.index(curve.labels[y]), columns.index(curve.labels[x])
        score = curve.scores[criterion][0]
        text, ink = f"{score:.2g}".replace("e-0", "e-").replace("e+0", "e"), "black"
        if curve.diverged or not np.isfinite(score):
            image[row, column, :3] = 0.85
            if curve.diverged:
                text, ink = f"× {curve.diverged}" if roomy else "×", _ALARM
        else:
            shade = np.ravel(scale.norm(np.clip(score, scale.norm.vmin, scale.norm.vmax)))[0]
            image[row, column], ink = scale.cmap(shade), "white" if shade < 0.6 else "black"
        if roomy or (curve.diverged and len(curves) <= 400):
            ax.text(column, row, text, ha="center", va="center", size=FONT - 2, color=ink)
    ax.pcolormesh(np.arange(len(columns) + 1) - 0.5, np.arange(len(rows) + 1) - 0.5, image)
    across, down = max(2, int(width / 0.45)), max(2, int(height / 0.2))
    for axis, values, most in ((ax.xaxis, columns, across), (ax.yaxis, rows, down)):
        ticks = range(0, len(values), -(-len(values) // most))
        texts = [f"{v:.3g}" if isinstance(v, float) else names.value(v) for v in values]
        axis.set_ticks(ticks, [wrapped(texts[tick], 10) for tick in ticks])


def _ordered(values: list[Any]) -> list[Any]:
    return values if any(isinstance(value, str) for value in values) else sorted(values)


def bar_label(score: str, curves: Sequence[Curve]) -> str:
    diverged = sum(curve.diverged for curve in curves)
    return f"{score}\n×: {diverged:,} runs diverged in all" if diverged else score
