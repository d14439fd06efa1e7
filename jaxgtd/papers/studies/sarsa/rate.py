"""Claim 1: the error is O(log³T/T), and under Theorem 1."""

import xarray as xr

from jaxgtd.analysis import log_cubed_over_t
from jaxgtd.papers.studies import criteria, figures
from jaxgtd.papers.studies.figures import BOUND, ERROR, PREDICTED
from jaxgtd.papers.studies.sarsa import judging
from jaxgtd.papers.studies.study import SUPPORTED, Finding, Study

_ORDER = "The slope of error/(log³T/T) over the last 1.5 decades is below 0.1, on both problems."


def _headline(study: Study, result: xr.Dataset) -> str:
    figure, (whole, scaled) = figures.panels(2)
    errors, predicted, steps = result.squared_error, result.asymptotic_squared_error, result.step
    figures.curves(whole, errors)
    figures.overlay(whole, predicted, "predicted constant/T", 30, **PREDICTED)
    figures.overlay(whole, result.bound_squared_error_zou_theorem_1, "Theorem 1", 30, **BOUND)
    later = steps[steps >= 30]
    whole.plot(later, log_cubed_over_t(later), "--", color="0.4", linewidth=1, label="log³T/T")
    title = "SARSA under Theorem 1's assumptions"
    figures.frame(whole, title, "updates T", ERROR, legend="lower left")
    figures.curves(scaled, (errors * steps).sel(step=slice(100, None)))
    figures.overlay(scaled, predicted * steps, "predicted constant", 100, **PREDICTED)
    scaled.set_ylim(bottom=0)
    title = "The rate is 1/T, with the predicted constant"
    figures.frame(scaled, title, "updates T", f"T × {ERROR}", "x")
    return study.save(figure, "rate")


def _unprojected_figure(study: Study, result: xr.Dataset) -> str:
    figure, (ax,) = figures.panels(1)
    figures.curves(ax, result.squared_error)
    figures.overlay(ax, result.asymptotic_squared_error, "predicted constant/T", 30, **PREDICTED)
    later = result.step[result.step >= 30]
    ax.plot(later, log_cubed_over_t(later), "--", color="0.4", linewidth=1, label="log³T/T")
    figures.frame(ax, "The same steps with no projection", "updates T", ERROR)
    return study.save(figure, "unprojected")


def check_rate(study: Study) -> list[Finding]:
    result, free = study.run("rate"), study.run("unprojected")
    errors, predicted = result.squared_error, result.asymptotic_squared_error
    window = judging.window(errors)
    shared = {"expected": SUPPORTED, "figure": _headline(study, result), "sweeps": ("rate",)}
    constants = (predicted * result.step).isel(step=-1)
    return [
        criteria.stays_bounded(errors, log_cubed_over_t, window=window).finding(
            "sarsa-1a",
            claim="Where the assumptions hold, the mean squared error is O(log³T/T).",
            criterion=_ORDER,
            quantity="slope of error/(log³T/T)",
            **shared,
        ),
        judging.under_theorem(study, "rate", "zou_theorem_1").finding(
            "sarsa-1b",
            claim="The error lies under Theorem 1.",
            criterion="The mean is under the bound at every checkpoint, on both problems.",
            quantity="least bound/error",
            **shared,
        ),
        criteria.has_exponent(errors, -1, window=window).finding(
            "sarsa-1c",
            claim="The error falls as 1/T, which is sharper than the theorem.",
            criterion="The exponent over the last 1.5 decades is within 0.1 of −1.",
            quantity="exponent",
            **shared,
        ),
        judging.matches(errors, predicted).finding(
            "sarsa-1d",
            claim="T × error tends to the constant that the exact theory predicts.",
            criterion=f"The mean is {judging.NEAR_PREDICTION}.",
            quantity="error/prediction",
            details=[f"{case}: the constant is {c:.4g}." for case, c in judging.cells(constants)],
            **shared,
        ),
        criteria.together(
            criteria.stays_bounded(free.squared_error, log_cubed_over_t, window=window),
            judging.matches(free.squared_error, free.asymptotic_squared_error),
        ).finding(
            "sarsa-1e",
            claim="The rate holds without the projection.",
            criterion=f"{_ORDER} The mean is {judging.NEAR_PREDICTION}.",
            quantity="slope of error/(log³T/T)",
            expected=SUPPORTED,
            figure=_unprojected_figure(study, free),
            sweeps=("unprojected",),
        ),
    ]
