"""Whether a rate holds: "pass", "fail", or "inconclusive" when the interval cannot decide."""

import math
from typing import NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from jaxgtd.analysis.against import Line, Lines, is_time, lines_of
from jaxgtd.analysis.cells import Index, at, gather
from jaxgtd.analysis.inputs import (
    Against,
    Errors,
    ReferenceLike,
    Window,
    as_errors,
    at_quantile,
    steps_of,
)
from jaxgtd.analysis.rates import fit_line
from jaxgtd.analysis.references import as_reference, reference_along
from jaxgtd.analysis.sample import Sample, critical, error_samples, mean_interval
from jaxgtd.analysis.settling import may_be_turning, runs_spread, slopes_to_come
from jaxgtd.analysis.slopes import (
    Rate,
    default_columns,
    fit,
    window_columns,
)
from jaxgtd.errors import InputError
from jaxgtd.typing import Floats, Ints
from jaxgtd.values import number

PASS, FAIL, INCONCLUSIVE = "pass", "fail", "inconclusive"
_SPREADING = "The runs are still drawing apart, so their noise has yet to outweigh their start."
_EARLY = "The run ends before its predicted asymptote, so this is a transient."


class Claim(NamedTuple):
    """The slope lies from `least` to `most`. With no `least` it is that of error / reference."""

    least: float
    most: float
    over: str = "steps"

    def holds(self, low: float, high: float) -> bool:
        return self.least <= low and high <= self.most

    def excludes(self, low: float, high: float) -> bool:
        return high < self.least or low > self.most


def judge_rate(
    errors: Errors,
    *,
    steps: ArrayLike | None = None,
    exponent: float | None = None,
    at_most: ReferenceLike | None = None,
    tolerance: float = 0.1,
    window: Window = None,
    against: Against = None,
    quantile: float | None = None,
) -> xr.Dataset:
    """Judge in every cell whether the mean error falls as T^`exponent`, or `at_most` as slowly.

    A claim fails when the whole 95% interval is on the wrong side, or a run diverged. It is
    inconclusive when the interval cannot decide, or when the curve has not settled on a rate.

    Args:
        errors: As for `fit_rate`, and so are `steps`, `window`, `against` and `quantile`.
        exponent: Passes when the whole interval is within `tolerance` of it.
        at_most: An exponent, a function of T or an array over the checkpoints. Passes when the
            interval for the slope of error / reference lies below `tolerance`.

    Returns:
        The variables of `fit_rate`, with `verdict`, a sentence of `reason`, and `seeds_needed`:
        about how many would decide an inconclusive cell, else NaN. With `at_most`, the exponents
        describe error / reference.
    """
    if (exponent is None) == (at_most is None):
        raise InputError("Pass exactly one of exponent= and at_most=.")
    tolerance = number("tolerance", tolerance, above=0)
    claim = Claim(-math.inf, tolerance)
    if exponent is not None:
        exponent = number("exponent", exponent)
        claim = Claim(exponent - tolerance, exponent + tolerance)
    if not is_time(against):
        found = lines_of(errors, against, steps, quantile)
        cells = [_judge_line(found, line, claim, at_most, window) for line in found.lines]
        return gather(found.frame, cells)
    errors = at_quantile(as_errors(errors, steps), quantile)
    columns, cells = window_columns(steps_of(errors), window), []
    references = None if at_most is None else as_reference(at_most, errors, "at_most")
    for index, sample in error_samples(errors):
        reference = None if references is None else at(references, index)
        cells.append(_judge_over_time(sample, reference, columns, claim, _is_early(errors, index)))
    return gather(errors, cells)


def ratio_to(
    errors: Errors,
    reference: ReferenceLike,
    *,
    steps: ArrayLike | None = None,
    tolerance: float = 0.1,
    window: Window = None,
) -> xr.Dataset:
    """Return mean error / `reference` at each checkpoint, and whether that stays bounded.

    Args:
        errors: As for `judge_rate`, and so are `steps`, `tolerance` and `window`.
        reference: A function of T, an exponent, an array over the checkpoints, or a `DataArray`
            with a curve for each cell.

    Returns:
        `ratio`, with a 95% band from `ratio_low` to `ratio_high`, which is NaN where the reference
        is not positive; and the variables of `judge_rate` with `at_most`. The `verdict` is "pass"
        when the ratio stays bounded and "fail" when it grows.
    """
    errors = as_errors(errors, steps)
    claim = Claim(-math.inf, number("tolerance", tolerance, above=0))
    columns = window_columns(steps_of(errors), window)
    references, cells = as_reference(reference, errors), []
    for index, sample in error_samples(errors):
        is_early = _is_early(errors, index)
        cell = _judge_over_time(sample, at(references, index), columns, claim, is_early)
        band = mean_interval(sample.over(at(references, index)))
        cells.append({"ratio": band.value, "ratio_low": band.low, "ratio_high": band.high, **cell})
    return gather(errors, cells)


def _is_early(errors: xr.DataArray, index: Index) -> bool:
    return "at_asymptote" in errors.coords and bool(np.any(at(errors["at_asymptote"], index) == 0))


def _check_reference(reference: Floats, steps: Floats, word: str = "step") -> None:
    for value, step in zip(reference, steps, strict=True):
        if not 0 < value < math.inf:
            raise InputError(
                f"The reference is {value:g} at {word} {step:g}. It must be positive and finite "
                "throughout the window: pass a window= where it is."
            )


def _judge_line(
    found: Lines, line: Line, claim: Claim, at_most: ReferenceLike | None, window: Window
) -> dict[str, object]:
    rate = fit_line(line, window)
    if at_most is not None and not math.isnan(rate.first):
        x, reference = line.sample.steps, reference_along(at_most, found, line, "at_most")
        inside = (x >= rate.first) & (x <= rate.last)
        _check_reference(reference[inside], x[inside], found.name)
        rate = fit_line(line._replace(sample=line.sample.over(reference)), window)
    verdict, reason, needed = _judge_window(line.sample, rate, claim._replace(over=found.name))
    if rate.bending:
        reason += " The curve bends, so it is no power law here."
    return _cell(verdict, reason, needed, rate)


def _judge_over_time(
    sample: Sample, reference: Floats | None, columns: Ints | None, claim: Claim, is_early: bool
) -> dict[str, object]:
    # The window and the plateau are the error's own, whatever it is compared with.
    window = default_columns(sample) if columns is None else columns
    judged, rate = sample, fit(sample, columns, window)
    is_straight = not rate.bending and slopes_to_come(sample, window, rate) is not None
    if reference is not None:
        reference = np.broadcast_to(reference, sample.steps.shape)
        _check_reference(reference[window], sample.steps[window])
        judged = sample.over(reference)
        rate = fit(judged, columns, window)._replace(plateau=rate.plateau)
    verdict, reason, needed = _judge_window(sample, rate, claim)
    if not (sample.diverged or math.isnan(rate.high)):
        # A power law has settled, even beside a reference that is none.
        doubts = [None if is_straight else _bend(judged, window, rate, claim)]
        doubts += [_EARLY if is_early else _SPREADING if runs_spread(sample, window) else None]
        towards = 1 if rate.high < claim.least else -1
        if verdict == FAIL and not any(doubts) and may_be_turning(judged, window, towards):
            doubts = ["The curve may be bending towards the claim."]
        if any(doubts):
            verdict, needed = INCONCLUSIVE, math.nan
            reason = f"{_measured(rate, claim)}. {' '.join(filter(None, doubts))} Run for longer."
    if verdict != PASS and rate.plateau:
        reason += " The error has reached a plateau."
    return _cell(verdict, reason, needed, rate)


def _bend(sample: Sample, window: Ints, rate: Rate, claim: Claim) -> str | None:
    """Say how a curve bends, unless it has so nearly settled that the bend cannot matter."""
    coming = slopes_to_come(sample, window, rate)
    if coming and (not rate.bending or claim.holds(*coming) or claim.excludes(*coming)):
        return None
    if not rate.bending or math.isnan(rate.limit):
        return "The curve is still bending, and shows no limit yet."
    ends = f"{rate.limit_low:z.2f} to {rate.limit_high:z.2f}"
    return f"The curve is still bending, towards {rate.limit:z.2f} ({ends})."


def _cell(verdict: str, reason: str, needed: float, rate: Rate) -> dict[str, object]:
    reason = reason[0].upper() + reason[1:]
    return {"verdict": verdict, **rate._asdict(), "seeds_needed": needed, "reason": reason}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _span(rate: Rate, claim: Claim) -> str:
    return f"over {claim.over} {_number(rate.first)} to {_number(rate.last)}"


def _measured(rate: Rate, claim: Claim) -> str:
    name = "slope of error/reference" if math.isinf(claim.least) else "exponent"
    interval = f"95% interval {rate.low:z.3f} to {rate.high:z.3f}"
    return f"the {name} is {rate.exponent:z.3f} ({interval}) {_span(rate, claim)}"


def _judge_window(sample: Sample, rate: Rate, claim: Claim) -> tuple[str, str, float]:
    """Return the verdict on the window's slope, its reason, and the seeds that would decide it."""
    least, most, ratio = claim.least, claim.most, math.isinf(claim.least)
    over, measured = _span(rate, claim), _measured(rate, claim)
    wanted = f"below {most:g}" if ratio else f"within {least:z.6g} to {most:z.6g}"
    if math.isnan(rate.first):
        return INCONCLUSIVE, rate.limit_reason, math.nan
    if sample.absent:
        return FAIL, "every value is NaN: the runs diverged, or lack this metric.", math.nan
    if sample.diverged:
        return FAIL, f"{sample.diverged:,} of {sample.seeds:,} runs diverged.", math.nan
    if math.isnan(rate.exponent):
        reason = f"the mean error is 0 or overflows {over}, so it has no rate. Choose a window."
        return INCONCLUSIVE, reason, math.nan
    if sample.seeds == 1:
        reason = f"one seed gives no interval for its slope of {rate.exponent:z.3f} {over}."
        return INCONCLUSIVE, f"{reason} Start with 256 seeds.", math.nan
    if claim.holds(rate.low, rate.high):
        return PASS, f"{measured}, {wanted}.", math.nan
    if claim.excludes(rate.low, rate.high):
        return FAIL, f"{measured}, not {wanted}.", math.nan
    # Deciding four times in five takes a margin of 2.8 standard errors.
    error = (rate.high - rate.exponent) / critical(len(sample.sums), 0.95)
    margin = max(min(abs(rate.exponent - least), abs(rate.exponent - most)), error / 4)
    needed = more_seeds(sample.seeds, 2.8 * error / margin if math.isfinite(error) else 3.0)
    reason = (
        f"{measured}, which {sample.seeds:,} seeds cannot show to be {wanted}."
        f" About {needed:,.0f} seeds would decide, or a longer run."
    )
    return INCONCLUSIVE, reason, needed


def more_seeds(seeds: int, shrink: float) -> float:
    """Return about how many seeds make a standard error `shrink` times smaller: at least double."""
    return float(f"{max(seeds * max(shrink**2, 2), 16):.2g}")
