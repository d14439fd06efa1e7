"""Claims 2 and 3: the mean gap is O(o₁), and its spread across seeds is O(o₂)."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxgtd.papers.studies import figures
from jaxgtd.papers.studies.criteria import Judgement, all_of, stays_bounded
from jaxgtd.papers.studies.gtd.runs import (
    LEVEL,
    RunsOfSchedule,
    learners,
    schedules,
    spread,
    spread_stays_bounded,
    tolerance,
    window,
)
from jaxgtd.papers.studies.study import MEASURED, SUPPORTED, Finding, Study

_STATED = {
    "c/√t": ("ln T/√T", lambda t: np.log(t) / np.sqrt(t)),
    "c/t": ("1/ln T", lambda t: 1 / np.log(t)),
    "c/√T": ("1/√T", lambda t: 1 / np.sqrt(t)),
}
O1, O2 = "bound_gap_wang_o1", "bound_gap_wang_o2"


def is_of_order(errors: xr.DataArray, reference: xr.DataArray) -> Judgement:
    return stays_bounded(errors, reference, tolerance=tolerance(reference), window=window(errors))


def _guide(ax: Axes, order: xr.DataArray, curves: xr.DataArray, label: str) -> None:
    """Draw an order, scaled to end just above the curves: only its shape is claimed."""
    order = order.isel({dim: 0 for dim in order.dims if dim != "step"})
    scale = 1.25 * float(curves.isel(step=-1).max() / order[-1])
    figures.draw(ax, scale * order, label=label, **figures.GUIDE)


def _figure(found: list[RunsOfSchedule]) -> Figure:
    figure, axes = figures.log_panels(2, 3, sharex="col")
    for (name, _, runs), (above, below) in zip(found, axes.T, strict=True):
        for cell, style in learners(runs):
            figures.draw_mean(above, cell["gap"], **style)
            figures.draw(below, spread(cell["gap"]), **style)
        label = "o₁ above and o₂ below, scaled"
        _guide(above, runs[O1], runs["gap"].mean("seed"), label)
        _guide(below, runs[O2], spread(runs["gap"]), label)
        above.set_title(f"α = {name}:  o₁ ~ {_STATED[name][0]}", size=figures.FONT)
        below.set_xlabel("horizon T" if name == "c/√T" else "updates T")
    axes[0, 0].set_ylabel("mean gap")
    axes[1, 0].set_ylabel(f"{LEVEL:.0%} quantile − median")
    return figures.with_one_legend(figure)


def _mean(id: str, schedule: RunsOfSchedule, figure: str) -> Finding:
    name, sweep, runs = schedule
    gap, (words, rate) = runs["gap"], _STATED[name]
    stated = rate(gap["step"].where(gap["step"] > 1))
    ratios = (gap.mean("seed") / runs[O1]).sel(step=slice(*window(gap)))
    judged = [is_of_order(gap, runs[O1]).named("o₁"), is_of_order(gap, stated).named(words)]
    return all_of(judged).finding(
        id,
        claim=f"With α = {name} the mean gap is O(o₁) = O({words}).",
        criterion=f"Over the last two decades, the slope of gap/o₁ is below"
        f" {tolerance(runs[O1]):.2g}, and that of gap/({words}) below {tolerance(stated):.2g}.",
        expected=SUPPORTED,
        quantity="the greatest slope of gap/order",
        figure=figure,
        sweeps=(sweep,),
        details=[f"There gap/o₁ lies from {ratios.min():.2g} to {ratios.max():.2g}."],
    )


def _early(study: Study) -> Finding:
    runs = study.run("early")
    gap, first = runs["gap"], int(runs["step"][0])
    figure, ax = figures.log_panels(1, 1)
    figures.draw_mean(ax, gap / runs[O1], figures.COLOURS[0])
    ax.set(xlabel="horizon T", ylabel="mean gap / o₁")
    judged = stays_bounded(gap, runs[O1], window=(first, 100 * first))
    listed = ", ".join(f"{ratio:.2g}" for ratio in (gap.mean("seed") / runs[O1]).values)
    return judged._replace(verdict=MEASURED, details=(f"gap/o₁ is {listed}.",)).finding(
        "gtd-2d",
        claim="How GTD's gap/o₁ behaves before ατ is small, with α = c/√T.",
        criterion="None: the bias is linear in α only once ατ is small, so the ratio rises first.",
        expected=MEASURED,
        quantity="the slope of gap/o₁ over the first two decades",
        figure=study.save(figure, "early"),
        sweeps=("early",),
    )


def _spread(id: str, schedule: RunsOfSchedule, figure: str) -> Finding:
    name, sweep, runs = schedule
    return spread_stays_bounded(runs["gap"], runs[O2]).finding(
        id,
        claim=f"With α = {name} the gap's spread across seeds is O(o₂).",
        criterion=f"Over the last two decades, the slope of ({LEVEL:g} quantile − median)/o₂ is"
        f" below {tolerance(runs[O2]):.2g}.",
        expected=SUPPORTED,
        quantity="the greatest slope of spread/o₂",
        figure=figure,
        sweeps=(sweep,),
    )


def _floor_figure(runs: xr.Dataset) -> Figure:
    figure, (left, right) = figures.log_panels(1, 2)
    for hold, colour in zip(runs["hold"].values, figures.COLOURS, strict=False):
        cell = runs.sel(hold=hold)
        label = f"hold {hold:g}, τ = {float(cell['mixing_time']):g}"
        figures.draw_mean(left, cell["gap"], colour, label=label)
        figures.draw(right, spread(cell["gap"]), color=colour)
    _guide(right, runs[O2], spread(runs["gap"]), "o₂, scaled")
    left.set(xlabel="updates", ylabel="mean gap")
    right.set(xlabel="updates", ylabel=f"{LEVEL:.0%} quantile − median")
    return figures.with_one_legend(figure)


def check_rates(study: Study) -> list[Finding]:
    found, floors = schedules(study), study.run("floors")
    figure = study.save(_figure(found), "rates")
    # Only here do the two orders part company: o₁ stays put while o₂ falls.
    constant = RunsOfSchedule("c", "floors", floors)
    return [
        *(_mean(f"gtd-2{letter}", one, figure) for letter, one in zip("abc", found, strict=True)),
        _early(study),
        *(_spread(f"gtd-3{letter}", one, figure) for letter, one in zip("abc", found, strict=True)),
        _spread("gtd-3d", constant, study.save(_floor_figure(floors), "floors")),
    ]
