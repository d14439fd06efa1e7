"""Claim 5: Theorem 1's condition on the step is only sufficient. The true edge is 2gκ = 1."""

import numpy as np
import xarray as xr

import jaxgtd
from jaxgtd import analysis
from jaxgtd.analysis.plots.styles import COLOURS
from jaxgtd.papers.studies import criteria, figures
from jaxgtd.papers.studies.figures import ERROR, PREDICTED
from jaxgtd.papers.studies.sarsa import judging
from jaxgtd.papers.studies.study import SUPPORTED, Finding, Study

# Between these values of 2gκ, the terms in 1/T and T^(−2gκ) stay comparable for many decades.
_WELL_BELOW, _WELL_ABOVE = 0.5, 2.0


def _figure(
    study: Study, errors: xr.DataArray, rates: xr.Dataset, kappa: float, least: float
) -> str:
    figure, (left, right) = figures.panels(2)
    figures.curves(left, errors)
    figures.frame(left, "Steps scale/t, all too small for Theorem 1", "updates T", ERROR)
    scales = np.linspace(0, 1.2 * least, 200)
    predicted = -np.minimum(1, 2 * scales * kappa)
    right.plot(scales, predicted, color="black", label="−min(1, 2gκ)", **PREDICTED)
    spans = [rates.exponent - rates.low, rates.high - rates.exponent]
    right.errorbar(
        rates.scale, rates.exponent, spans, fmt="o", color=COLOURS[0], markersize=4, label="fitted"
    )
    right.axvspan(
        least, scales[-1], color=COLOURS[2], alpha=0.15, linewidth=0, label="Theorem 1 applies"
    )
    figures.frame(right, "The exponent over the last 1.5 decades", "scale g", "exponent", "")
    return study.save(figure, "small_steps")


def check_small_steps(study: Study) -> list[Finding]:
    errors = study.run("small_steps").squared_error
    answers = jaxgtd.solve(study.sweep("small_steps"))[0]
    kappa = answers["fixed_points"][0]["contraction"]
    least = answers["assumptions"]["step_size"]["scale"]
    window, gain = judging.window(errors), 2 * kappa * errors.scale.values
    rates = analysis.fit_rate(errors, window=window)
    figure = _figure(study, errors, rates, kappa, least)
    shared = {"expected": SUPPORTED, "figure": figure, "sweeps": ("small_steps",)}
    kept = errors.isel(scale=(gain >= _WELL_ABOVE) & (errors.scale.values < least))
    lost = (
        criteria.has_exponent(errors.isel(scale=place), -gain[place], window=window).named(
            f"2gκ = {gain[place]:.3g}"
        )
        for place in np.flatnonzero(gain <= _WELL_BELOW)
    )
    between = [
        f"2gκ = {gain[place]:.3g}, not judged: the exponent is {rates.exponent[place]:.3f}."
        for place in np.flatnonzero((gain > _WELL_BELOW) & (gain < _WELL_ABOVE))
    ]
    return [
        criteria.has_exponent(kept, -1, window=window).finding(
            "sarsa-5a",
            claim="Steps g/t too small for Theorem 1 keep the rate 1/T while 2gκ > 1.",
            criterion=f"With g below 1/(2w_s) and 2gκ ≥ {_WELL_ABOVE:g}, the exponent is within 0.1"
            " of −1.",
            quantity="exponent",
            details=[f"Theorem 1 needs g ≥ {least:.4g}, and 2gκ = 1 at g = {1 / (2 * kappa):.4g}."],
            **shared,
        ),
        criteria.all_of(lost).finding(
            "sarsa-5b",
            claim="When 2gκ < 1 the rate is lost, and the error falls as T^(−2gκ).",
            criterion=f"Wherever 2gκ ≤ {_WELL_BELOW:g}, the exponent is within 0.1 of −2gκ.",
            quantity="exponent",
            details=between,
            **shared,
        ),
    ]
