"""Claim 4: how the error depends on the mixing rate."""

import numpy as np
import xarray as xr

from jaxgtd.analysis.plots.styles import COLOURS
from jaxgtd.papers.studies import criteria, figures
from jaxgtd.papers.studies.criteria import Judgement
from jaxgtd.papers.studies.figures import BOUND, ERROR, PREDICTED
from jaxgtd.papers.studies.sarsa import judging
from jaxgtd.papers.studies.study import MEASURED, SUPPORTED, Finding, Study

_CASES = {
    "exact": "the features represent the action values",
    "inexact": "the features cannot represent the action values",
}


def _constants(result: xr.Dataset) -> xr.DataArray:
    return judging.late(result.squared_error * result.step)


def _figure(study: Study, result: xr.Dataset) -> str:
    figure, (left, right) = figures.panels(2)
    for colour, case in zip(COLOURS, _CASES, strict=False):
        own = result.sel(case=case)
        relaxation, last = 1 / (1 - own.second_eigenvalue), own.isel(step=-1)
        numbers = np.transpose([judging.mean_of(x) for _, x in judging.cells(_constants(own))])
        label = f"{case} features"
        figures.band(left, relaxation, numbers, colour, label=label, marker="o", markersize=4)
        predicted = last.asymptotic_squared_error * last.step
        left.plot(relaxation, predicted, color=colour, label="predicted", **PREDICTED)
    # The bound depends on the rewards only through the largest, so the cases share it.
    bound = last.bound_squared_error_zou_theorem_1 * last.step
    right.plot(relaxation, bound, color="0.3", marker="o", markersize=4, **BOUND)
    x = "relaxation time 1/(1 − λ₂)"
    figures.frame(left, "The error", x, f"T × {ERROR}")
    figures.frame(right, "Theorem 1 at the last step", x, "T × bound")
    return study.save(figure, "mixing")


def _growth(own: xr.Dataset) -> Judgement:
    """Measure the slowest chain's error over the fastest's."""
    constants, ends = _constants(own), own.isel(laziness=[0, -1], step=-1)
    value, low, high = judging.ratio_of(constants.isel(laziness=-1), constants.isel(laziness=0))
    predicted, bound = ends.asymptotic_squared_error, ends.bound_squared_error_zou_theorem_1
    fastest, slowest = ends.mixing_time.values
    detail = (
        f"The mixing time goes from {fastest:g} to {slowest:g}. The predicted constant is"
        f" multiplied by {predicted[1] / predicted[0]:.3g}, and Theorem 1 by"
        f" {bound[1] / bound[0]:.3g}."
    )
    return Judgement(MEASURED, float(value), (float(low), float(high)), (detail,))


def _exponent(own: xr.Dataset) -> Judgement:
    bound = own.bound_squared_error_zou_theorem_1.isel(step=-1)
    return criteria.exponent_in_mixing_time(_constants(own), bound, "Theorem 1", stated=2)


def check_mixing(study: Study) -> list[Finding]:
    result = study.run("mixing")
    shared = {"figure": _figure(study, result), "sweeps": ("mixing",)}
    growths = [
        _growth(result.sel(case=case)).finding(
            f"sarsa-4{letter}",
            claim=f"How slower mixing changes the error, where {words}.",
            criterion="None: the paper's bound grows with the mixing time, but is only a bound.",
            quantity="error at laziness 0.9 over that at 0",
            expected=MEASURED,
            **shared,
        )
        for letter, (case, words) in zip("ab", _CASES.items(), strict=True)
    ]
    holds = criteria.together(
        judging.matches(result.squared_error, result.asymptotic_squared_error),
        judging.under_theorem(study, "mixing", "zou_theorem_1"),
    ).finding(
        "sarsa-4c",
        claim="At every mixing rate the error has its predicted constant, under Theorem 1.",
        criterion=f"In each cell the mean is under the bound, and {judging.NEAR_PREDICTION}.",
        quantity="error/prediction",
        expected=SUPPORTED,
        **shared,
    )
    exponents = [
        _exponent(result.sel(case=case)).finding(
            f"sarsa-4{letter}",
            claim=f"How the error grows with τ, beside Theorem 1, where {words}.",
            criterion="None: the bound is only a ceiling.",
            quantity="the exponent in τ",
            expected=MEASURED,
            **shared,
        )
        for letter, (case, words) in zip("de", _CASES.items(), strict=True)
    ]
    return [*growths, holds, *exponents]
