"""Whether a rate holds: "pass", "fail", or "inconclusive" when the interval cannot decide."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from jaxgtd.analysis.cells import Floats, as_errors, as_number, at, gather, steps_of
from jaxgtd.analysis.rates import Rate, default_columns, fit, window_columns
from jaxgtd.analysis.references import as_reference
from jaxgtd.analysis.sample import Sample, critical, error_samples, mean_interval
from jaxgtd.errors import InputError

PASS, FAIL, INCONCLUSIVE = "pass", "fail", "inconclusive"


def judge_rate(
    errors: Any,
    *,
    steps: Any = None,
    exponent: float | None = None,
    at_most: Any = None,
    tolerance: float = 0.1,
    window: Any = None,
) -> xr.Dataset:
    """Judge in every cell whether the mean error falls as T^`exponent`, or `at_most` as slowly.

    `exponent` passes when the whole 95% interval is within `tolerance` of it. `at_most` is an
    exponent, a function of T or an array over the checkpoints; it passes when the interval for the
    slope of error / reference lies below `tolerance`. Either fails when the whole interval is on
    the wrong side, or a run diverged. Anything else is inconclusive.

    Returns:
        The variables of `fit_rate`, with `verdict`, a sentence of `reason`, and `seeds_needed`:
        about how many would decide an inconclusive cell, else NaN. With `at_most`, `exponent`,
        `low` and `high` describe error / reference.
    """
    if (exponent is None) == (at_most is None):
        raise InputError("Pass exactly one of exponent= and at_most=.")
    errors = as_errors(errors, steps)
    tolerance = as_number(tolerance, "tolerance", above=0)
    columns = window_columns(steps_of(errors), window)
    cells = []
    if exponent is not None:
        exponent = as_number(exponent, "exponent")
        allowed = exponent - tolerance, exponent + tolerance
        for _, sample in error_samples(errors):
            cells.append(_judge(sample, fit(sample, columns), allowed))
    else:
        references = as_reference(at_most, errors, "at_most")
        for index, sample in error_samples(errors):
            rate = _fit_ratio(sample, at(references, index), columns)
            cells.append(_judge(sample, rate, (-math.inf, tolerance)))
    return gather(errors, cells)


def ratio_to(
    errors: Any, reference: Any, *, steps: Any = None, tolerance: float = 0.1, window: Any = None
) -> xr.Dataset:
    """Return mean error / `reference` at each checkpoint, and whether that stays bounded.

    `reference` is a function of T, an exponent, an array over the checkpoints, or a `DataArray`
    with a curve for each cell. The result has `ratio`, `ratio_low` and `ratio_high` (a 95% band,
    NaN where the reference is not positive) and the variables of `judge_rate` with `at_most`:
    the `verdict` is "pass" when the ratio stays bounded and "fail" when it grows.
    """
    errors = as_errors(errors, steps)
    tolerance = as_number(tolerance, "tolerance", above=0)
    columns = window_columns(steps_of(errors), window)
    references, cells = as_reference(reference, errors), []
    for index, sample in error_samples(errors):
        curve = at(references, index)
        cell = _judge(sample, _fit_ratio(sample, curve, columns), (-math.inf, tolerance))
        band = mean_interval(_divided(sample, curve))
        cells.append({"ratio": band.value, "ratio_low": band.low, "ratio_high": band.high, **cell})
    return gather(errors, cells)


def _divided(sample: Sample, reference: Floats) -> Sample:
    usable = np.isfinite(reference) & (reference > 0)
    with np.errstate(over="ignore"):
        return replace(sample, sums=sample.sums / np.where(usable, reference, np.nan))


def _fit_ratio(sample: Sample, reference: Floats, columns: Any) -> Rate:
    # The window and the plateau are the error's own, whatever it is compared with.
    own = fit(sample, columns := default_columns(sample) if columns is None else columns)
    reference = np.broadcast_to(reference, sample.steps.shape)
    for column in columns:
        if not 0 < reference[column] < math.inf:
            raise InputError(
                f"The reference is {reference[column]:g} at step {sample.steps[column]:g}. It must"
                " be positive and finite throughout the window: pass a window= where it is."
            )
    return fit(_divided(sample, reference), columns)._replace(plateau=own.plateau)


def _judge(sample: Sample, rate: Rate, allowed: tuple[float, float]) -> dict[str, Any]:
    least, most = allowed
    ratio, needed = math.isinf(least), math.nan
    over = f"over steps {rate.first:,.0f} to {rate.last:,.0f}"
    measured = (
        f"the {'slope of error/reference' if ratio else 'exponent'} is {rate.exponent:z.3f}"
        f" (95% interval {rate.low:z.3f} to {rate.high:z.3f}) {over}"
    )
    wanted = f"below {most:g}" if ratio else f"within {least:z.6g} to {most:z.6g}"
    if sample.absent:
        verdict, reason = FAIL, "every value is NaN: the runs diverged, or lack this metric."
    elif sample.diverged:
        verdict, reason = FAIL, f"{sample.diverged:,} of {sample.seeds:,} runs diverged."
    elif math.isnan(rate.exponent):
        verdict = INCONCLUSIVE
        reason = f"the mean error is 0 or overflows {over}, so it has no rate. Choose a window."
    elif sample.seeds == 1:
        verdict = INCONCLUSIVE
        reason = f"one seed gives no interval for its slope of {rate.exponent:z.3f} {over}."
        reason += " Start with 256 seeds."
    elif least <= rate.low and rate.high <= most:
        verdict, reason = PASS, f"{measured}, {wanted}."
    elif rate.high < least or rate.low > most:
        verdict, reason = FAIL, f"{measured}, not {wanted}."
    else:
        # Deciding four times in five takes a margin of 2.8 standard errors.
        error = (rate.high - rate.exponent) / critical(len(sample.sums), 0.95)
        room = max(min(abs(rate.exponent - least), abs(rate.exponent - most)), error / 4)
        needed = more_seeds(sample.seeds, 2.8 * error / room if math.isfinite(error) else 3.0)
        verdict = INCONCLUSIVE
        reason = (
            f"{measured}, which {sample.seeds:,} seeds cannot show to be {wanted}."
            f" About {needed:,.0f} seeds would decide, or a longer run."
        )
    if verdict != PASS and rate.plateau:
        reason += " The error has reached a plateau."
    reason = reason[0].upper() + reason[1:]
    return {"verdict": verdict, **rate._asdict(), "seeds_needed": needed, "reason": reason}


def more_seeds(seeds: int, shrink: float) -> float:
    """Return about how many seeds make a standard error `shrink` times smaller: at least double."""
    return float(f"{max(seeds * max(shrink**2, 2), 16):.2g}")
