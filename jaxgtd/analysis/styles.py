"""How cells are told apart in a plot, and how axes are marked."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, Locator, MaxNLocator, NullLocator

from jaxgtd.analysis.cells import SCALES, describe, is_number
from jaxgtd.analysis.curves import Curve, grouped, values_of, without

# Okabe and Ito's palette for colour-blind readers, without its yellow, which is faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
DASHES = ("-", (0, (5, 2)), (0, (1.2, 1.2)), (0, (6, 1.5, 1.2, 1.5)), (0, (2.5, 3)))
MARKERS = "osD^Pph"
LEGEND_COLOURS = 12
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def literal(text: str, width: int = 200, lines: int = 2) -> str:
    """Return a user's text wrapped, and with no `$` that matplotlib would read as a formula."""
    wrapped = textwrap.wrap(text, width)
    shown = "\n".join(wrapped[:lines]) + "…" * (len(wrapped) > lines)
    return shown.replace("$", r"\$")


def spread(items: Sequence[Any], most: int) -> list[Any]:
    """Return at most `most` of `items`, evenly spaced and with both ends."""
    picks = np.linspace(0, len(items) - 1, min(most, len(items))).round()
    return [items[int(pick)] for pick in picks]


def colour_setting(curves: Sequence[Curve]) -> str | None:
    """Return the setting that colour shows: the step size, the learner, or the longest axis."""
    values = {name: seen for name, seen in values_of(curves).items() if len(seen) > 1}
    ranks = {k: (k in SCALES, k in ("case", "algorithm"), len(v)) for k, v in values.items()}
    return max(ranks, key=ranks.__getitem__, default=None)


class Styles:
    """A colour for each value of one setting, and a dash for each combination of the others.

    Numbers take an ordered colour map. Settings in `apart` are told apart by other means.
    """

    def __init__(self, curves: Sequence[Curve], apart: Sequence[str] = (), first: int = 0) -> None:
        self.apart = apart
        self.setting = colour_setting(curves)
        values: list[Any] = values_of(curves).get(self.setting or "", [])
        ordered = bool(values) and all(map(is_number, values))
        kinds = list(dict.fromkeys(self._kind(curve) for curve in curves))
        # Where the other settings already name each curve, a legend of two parts would be a puzzle.
        self.plain = len(kinds) == len(curves) or (len(kinds) == 1 and not ordered and not apart)
        self.styles: dict[Any, dict[str, Any]] = {}
        self.legend: list[Line2D] = []
        if self.plain:
            for number, curve in enumerate(curves, first):
                self.styles[self._key(curve)] = style = _nth(number)
                lost = f"{curve.diverged}/{curve.seeds} diverged" * (curve.diverged > 0)
                if name := ", ".join(filter(None, (describe(curve.labels), curve.note, lost))):
                    self.legend.append(handle(name, **style))
            return
        if ordered or len(values) > len(COLOURS):
            values = sorted(values) if ordered else values
            colours = list(colormaps["viridis"](np.linspace(0.0, 0.88, len(values))))
        else:
            colours = list(COLOURS[: len(values)])
        tints = {value: {"color": colour} for value, colour in zip(values, colours, strict=True)}
        dash = {kind: _dash(number) for number, kind in enumerate(kinds, bool(first))}
        if len(kinds) == 1 and not ordered:  # dashes are free to repeat what colour says
            tints = {value: {**_nth(n), **tint} for n, (value, tint) in enumerate(tints.items())}
        for curve in curves:
            tint = tints.get(curve.labels.get(self.setting or ""), {"color": "black"})
            self.styles[self._key(curve)] = {**dash[self._kind(curve)], **tint}
        for value in spread(values, LEGEND_COLOURS):
            self.legend.append(handle(describe({str(self.setting): value}), **tints[value]))
        if len(kinds) > 1:
            self.legend += [handle(describe(dict(k)), color="0.3", **dash[k]) for k in kinds]

    def _kind(self, curve: Curve) -> tuple[Any, ...]:
        return tuple(without(curve.labels, self.setting, *self.apart).items())

    def _key(self, curve: Curve) -> tuple[Any, ...]:
        return tuple(curve.labels.items())

    def name(self, curve: Curve) -> str:
        return describe(without(curve.labels, *self.apart))

    def of(self, curve: Curve) -> dict[str, Any]:
        return self.styles[self._key(curve)]


def _nth(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "linestyle": DASHES[number % len(DASHES)]}


def _dash(number: int) -> dict[str, Any]:
    style: dict[str, Any] = {"linestyle": DASHES[number % len(DASHES)]}
    if round_ := number // len(DASHES):
        style.update(marker=MARKERS[(round_ - 1) % len(MARKERS)], markersize=4, markevery=0.15)
    return style


def handle(label: str, **style: Any) -> Line2D:
    """Return a legend entry."""
    # matplotlib leaves out an entry that starts with an underscore.
    return Line2D([], [], label=" " * label.startswith("_") + literal(label, 30, 3), **style)


def panels_of(curves: Sequence[Curve], most: int) -> tuple[list[tuple[str, list[Curve]]], Styles]:
    """Split curves into at most `most` titled panels that can each be read, and style them."""
    setting, values = colour_setting(curves), values_of(curves)
    if len(curves) <= len(COLOURS):
        return [("", list(curves))], Styles(curves)
    dashed = None
    if len(grouped(curves, setting)) > most:
        few = [name for name, seen in values.items() if name != setting and 1 < len(seen) <= 3]
        dashed = min(few, key=lambda name: len(values[name]), default=None)
        dashed = dashed if len(values) > 2 else None
    groups = spread(grouped(curves, setting, dashed), most)
    panels = [(describe(labels), _thinned(group, setting)) for labels, group in groups]
    shown = [curve for _, group in panels for curve in group]
    return panels, Styles(shown, [name for name in values if name not in (setting, dashed)])


def _thinned(curves: list[Curve], setting: str | None) -> list[Curve]:
    kept = spread(values_of(curves).get(setting or "", []), 16)
    return [c for c in curves if setting not in c.labels or c.labels[setting] in kept]


class _LogTicks(Locator):
    """A few round ticks at any range. matplotlib's minor ticks double the time to draw."""

    def __call__(self) -> Any:
        assert self.axis is not None
        return self.tick_values(*sorted(self.axis.get_view_interval()))

    def tick_values(self, vmin: float, vmax: float) -> Any:
        low, high = math.log10(max(vmin, 1e-300)), math.log10(max(vmax, 1e-300))
        if high - low < 0.7:
            even = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(vmin, vmax)
            return [tick for tick in even if vmin <= tick <= vmax]
        stride = math.ceil((high - low) / 7)
        leading = (1, 2, 5) if high - low < 1.7 else (1, 3) if high - low < 2.8 else (1,)
        powers = range(math.floor(low / stride) * stride, math.floor(high) + 1, stride)
        ticks = (digit * 10.0**power for power in powers for digit in leading)
        return [tick for tick in ticks if vmin <= tick <= vmax]

    def nonsingular(self, v0: float, v1: float) -> tuple[float, float]:
        if not 0 < v0 <= v1 < math.inf:
            return 0.1, 10.0
        return (v0, v1) if v0 < v1 else (v0 / 2, v1 * 2)


def _power_of_ten(value: float, _position: Any = None) -> str:
    if 1e-2 <= value < 1e4:
        return f"{value:.4g}"
    digits, power = f"{value:.3e}".split("e")
    factor = "" if float(digits) == 1 else f"{float(digits):g}×"
    return f"{factor}10{str(int(power)).translate(SUPERSCRIPTS)}"


def mark_log(axis: Axis) -> None:
    """Mark a logarithmic axis in plain text, which spares the slow formula parser."""
    axis.set_major_locator(_LogTicks())
    axis.set_major_formatter(FuncFormatter(_power_of_ten))
    axis.set_minor_locator(NullLocator())
