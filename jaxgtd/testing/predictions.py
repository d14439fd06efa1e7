"""The assertion that a mean squared error equals what theory says it is."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jaxgtd.analysis.cells import (
    Floats,
    as_errors,
    as_number,
    at,
    indices,
    labels_of,
    per_cell,
    steps_of,
)
from jaxgtd.analysis.references import evaluate
from jaxgtd.analysis.sample import Sample, mean_interval, read
from jaxgtd.analysis.verdicts import FAIL, INCONCLUSIVE, PASS, more_seeds
from jaxgtd.errors import InputError
from jaxgtd.testing.rates import require

WIDEST = 0.5  # a band of more than ±50% would hold a curve that is wrong by half
ROUNDING = 1e-5  # about 100 float32 roundings of the weights


class Expected(NamedTuple):
    """What is predicted of one cell."""

    exact: Floats
    asymptote: float  # constant · T^exponent at the last checkpoint
    reason: str


def assert_matches_prediction(
    result: Any,
    prediction: Any = None,
    *,
    steps: Any = None,
    confidence: float = 0.999,
    tolerance: float = 0.1,
) -> None:
    """Assert that in every cell the mean squared error is the predicted one.

    Where the exact curve is known, it must lie in a band around the mean that holds at all
    checkpoints of all cells at once. Where only error ≈ constant · T^exponent is known, the 95%
    interval of the final mean must lie within `tolerance` of that, as a fraction.

    Args:
        result: A result that holds its predictions; or, with `prediction`, a result, a `DataArray`
            of errors, or a [seed, step] array with `steps`.
        prediction: The Dataset of `jaxgtd.predict`, or the exact curve as a `DataArray`, an array
            or a function of T. NaN marks a checkpoint where it is not known.
        confidence: The chance that a correct simulation stays inside the band.

    Raises:
        AssertionError: If the mean is off the prediction, a run diverged, a cell has no
            prediction, or the band is wider than ±50% and so shows little.
    """
    __tracebackhide__ = True
    confidence = as_number(confidence, "confidence", above=0.5, below=1)
    tolerance = as_number(tolerance, "tolerance", above=0)
    if isinstance(result, xr.Dataset):
        if "squared_error" not in result:
            raise InputError('The result has no "squared_error". Add it to the sweep\'s metrics.')
        errors = as_errors(result["squared_error"], steps)
    elif prediction is None:
        raise InputError("Pass a prediction with the errors, or a whole result that holds one.")
    else:
        errors = as_errors(result, steps)
    expected = _expected(errors, _held_by(result) if prediction is None else prediction)
    # Bonferroni's bound holds however checkpoints and cells are correlated.
    risk = (1 - confidence) / max(1, sum(np.isfinite(cell.exact).sum() for cell in expected))
    cells = []
    for index, labels, cell in zip(indices(errors), labels_of(errors), expected, strict=True):
        sample = read(errors, index)
        known = np.isfinite(cell.exact)
        if sample.diverged:
            outcome = FAIL, f"{sample.diverged:,} of {sample.seeds:,} runs diverged."
        elif not (known[sample.steps > 0].any() or cell.asymptote > 0):
            outcome = INCONCLUSIVE, f"Nothing is predicted: {cell.reason.rstrip('.')}."
        elif sample.seeds == 1:
            outcome = INCONCLUSIVE, "One seed gives no interval. Start with 1,024 seeds."
        else:
            outcome = PASS, ""
            if known[sample.steps > 0].any():
                outcome = _against_curve(sample.select(known), cell.exact[known], risk, confidence)
            if outcome[0] == PASS and not known[-1] and cell.asymptote > 0:
                outcome = _against_constant(sample.select([-1]), cell.asymptote, tolerance)
        cells.append((labels, *outcome))
    require("The prediction", cells)


def _held_by(result: xr.Dataset) -> xr.Dataset:
    """Return the predictions in a result under the names that `jaxgtd.predict` gives them."""
    names = {
        "predicted_squared_error": "squared_error",
        "asymptotic_squared_error": "asymptote",
        "prediction_reason": "reason",
    }
    return xr.Dataset({new: result[old] for old, new in names.items() if old in result})


def _expected(errors: xr.DataArray, prediction: Any) -> list[Expected]:
    steps = steps_of(errors)
    if callable(prediction):
        values = np.full(len(steps), np.nan)
        values[steps > 0] = evaluate(prediction, steps[steps > 0], "prediction")
        prediction = values
    parts = prediction if isinstance(prediction, xr.Dataset) else {"squared_error": prediction}
    names = ("squared_error", "asymptote", "constant", "exponent", "reason")
    known = {name: per_cell(parts[name], errors, "prediction") for name in names if name in parts}
    cells = []
    for index in indices(errors):
        cell: dict[str, Any] = {name: at(values, index) for name, values in known.items()}
        exact = np.broadcast_to(cell.get("squared_error", np.nan), steps.shape).astype(float)
        with np.errstate(all="ignore"):
            power_law = cell.get("constant", np.nan) * steps ** cell.get("exponent", np.nan)
        asymptote = float(np.ravel(cell.get("asymptote", power_law))[-1])
        reason = str(cell.get("reason", "")) or (
            "neither the exact error nor its constant is known. `jaxgtd predict` says why"
        )
        cells.append(Expected(exact, asymptote if np.isfinite(asymptote) else np.nan, reason))
    return cells


def _against_curve(
    sample: Sample, exact: Floats, risk: float, confidence: float
) -> tuple[str, str]:
    mean, low, high = mean_interval(sample, 1 - risk)
    with np.errstate(all="ignore"):
        # An event too rare for any seed to have met it still moves the exact mean, and shows in no
        # variance. Its chance is below ln(2/risk)/seeds; its size is taken from the cell's spread.
        spreads = np.linalg.norm(sample.shares / mean, axis=0) * np.sqrt(sample.seeds)
        spread = min(1.0, spreads.max(where=np.isfinite(spreads), initial=0.0))
        unseen = np.abs(exact) * spread * np.log(2 / risk) / sample.seeds
        # Weights off by ε move a squared distance d² by up to 2dε + ε². The error at the start,
        # which is the distance to the solution, stands in for the size of the weights.
        slip = ROUNDING * np.sqrt(np.maximum(np.abs(exact[0]), np.abs(exact)))
        rounding = 2 * np.sqrt(np.abs(exact)) * slip + slip**2
        widths = ((high - low) / 2 + unseen) / np.maximum(np.abs(exact), np.abs(mean))
        low, high = low - unseen - rounding, high + unseen + rounding
        beyond = np.fmax((exact - mean) / (high - mean), (mean - exact) / (mean - low))
    band = f"simultaneous {100 * confidence:g}% band"
    span = f"steps {sample.steps[0]:,.0f} to {sample.steps[-1]:,.0f}"
    if (outside := (exact < low) | (exact > high)).any():
        k = int(np.where(outside, beyond, -np.inf).argmax())
        return FAIL, (
            f"The prediction is outside the {band} at {outside.sum()} of {len(exact)} checkpoints"
            f" over {span}. At step {sample.steps[k]:,.0f} it is {exact[k]:.5g}, and the mean of"
            f" {sample.seeds:,} seeds is {mean[k]:.5g} ({low[k]:.5g} to {high[k]:.5g})."
        )
    # Once rounding is all that is left of the error, more seeds would show nothing more.
    widths = np.nan_to_num(widths[np.abs(exact) > rounding], nan=np.inf)
    if len(widths) and (width := max(np.median(widths), widths[-1])) > WIDEST:
        needed = more_seeds(
            sample.seeds, min(1.5 * width / WIDEST, np.sqrt(1024 / sample.seeds + 9))
        )
        return INCONCLUSIVE, (
            f"With {sample.seeds:,} seeds the {band} over {span} is ±{width:.0%} wide, and it must"
            f" be within ±{WIDEST:.0%} to show anything. About {needed:,.0f} seeds would decide."
        )
    return PASS, ""


def _against_constant(sample: Sample, asymptote: float, tolerance: float) -> tuple[str, str]:
    ratio, low, high = (float(x[0]) / asymptote for x in mean_interval(sample))
    if 1 - tolerance <= low and high <= 1 + tolerance:
        return PASS, ""
    measured = (
        f"At step {sample.steps[0]:,.0f} the mean error is {ratio:.3f} times the predicted"
        f" constant × T^exponent, {asymptote:.4g} (95% interval {low:.3f} to {high:.3f})"
    )
    if high < 1 - tolerance or low > 1 + tolerance:
        return FAIL, (
            f"{measured}, not within {tolerance:g} of 1. The constant is a limit, which a short"
            " run may not have reached."
        )
    error = (high - low) / 4
    needed = more_seeds(sample.seeds, 2.8 * error / max(abs(abs(ratio - 1) - tolerance), error / 4))
    return INCONCLUSIVE, (
        f"{measured}, which {sample.seeds:,} seeds cannot show to be within {tolerance:g} of 1."
        f" About {needed:,.0f} seeds would decide."
    )
