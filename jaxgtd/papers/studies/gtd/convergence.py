"""Claim 1: GTD and GTD2 converge under Markov sampling."""

import xarray as xr

from jaxgtd.papers.studies import figures
from jaxgtd.papers.studies.criteria import Judgement, stays_bounded
from jaxgtd.papers.studies.gtd.runs import learners, window
from jaxgtd.papers.studies.study import SUPPORTED, Finding, Study

_SLOWEST = -0.25


def keeps_falling(errors: xr.DataArray) -> Judgement:
    """A learner with the wrong limit levels off, which shows in the last decade first."""
    judged = stays_bounded(errors, 2 * _SLOWEST, tolerance=-_SLOWEST, window=window(errors, 1))
    low, high = (end + 2 * _SLOWEST for end in judged.interval)
    return judged._replace(measured=judged.measured + 2 * _SLOWEST, interval=(low, high))


def check_convergence(study: Study) -> list[Finding]:
    runs = study.run("rates").sel(case="root", drop=True)
    figure, axes = figures.log_panels(1, 2)
    for cell, style in learners(runs):
        for ax, metric in zip(axes, ("squared_error", "gap"), strict=True):
            figures.draw_mean(ax, cell[metric], **style)
    axes[0].set(xlabel="updates", ylabel="mean ‖θ − θ*‖²")
    axes[1].set(xlabel="updates", ylabel="mean gap")
    saved = study.save(figures.with_one_legend(figure), "convergence")
    return [
        keeps_falling(runs["squared_error"].isel(off_policy=place, drop=True)).finding(
            id,
            claim=f"GTD and GTD2 converge under Markov sampling, {policy} policy.",
            criterion=f"With α = 1/√t, the mean squared error still falls faster than T^{_SLOWEST}"
            " over the last decade. The reference below is 1/√T.",
            expected=SUPPORTED,
            quantity="the slower exponent",
            figure=saved,
            sweeps=("rates",),
        )
        for place, (id, policy) in enumerate((("gtd-1a", "on"), ("gtd-1b", "off")))
    ]
