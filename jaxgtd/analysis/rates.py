"""The exponent of the mean error: over a window, locally, and where it has stopped falling."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jaxgtd.analysis.cells import Floats, as_errors, as_number, as_numbers, gather, steps_of
from jaxgtd.analysis.sample import Interval, Sample, error_samples, log_contrast, mean_interval
from jaxgtd.errors import InputError

BEND = 0.05  # two slopes closer than this are one slope, however many seeds tell them apart
SLACK = 1 + 1e-6  # so that a checkpoint computed as 99.99999 is in a window from 100


class Rate(NamedTuple):
    """One cell's fit. The fields are the variables that `fit_rate` returns."""

    exponent: float
    low: float
    high: float
    first: float
    last: float
    diverged: int
    plateau: bool


def fit_rate(errors: Any, *, steps: Any = None, window: Any = None) -> xr.Dataset:
    """Fit mean error ≈ constant · T^exponent in every cell.

    The fit is least squares of log(mean over seeds) on log T. Its 95% interval comes from
    resampling whole seeds.

    Args:
        errors: A `DataArray` over `seed`, `step` and any axes, or a [seed, step] array.
        steps: The number of updates made at each checkpoint, where `errors` does not say.
        window: The (first, last) steps to fit. By default it ends at the last checkpoint T and
            starts at max(100, T/1000), or later if the curve is still bending there; it always
            keeps the last decade and three checkpoints.

    Returns:
        A Dataset over the axes with `exponent`, `low` and `high`; `first` and `last`, the window
        used; `diverged`, the count of runs that were ever not finite; and `plateau`, as
        `find_plateau` decides it. The exponent is NaN where the mean is 0 or not finite in the
        window: no run is dropped. With one seed the interval is NaN.

    >>> steps = np.array([100, 1000, 10_000])
    >>> float(fit_rate([2 / steps, 3 / steps], steps=steps).exponent.round(6))
    -1.0
    """
    errors = as_errors(errors, steps)
    columns = window_columns(steps_of(errors), window)
    return gather(errors, [fit(sample, columns)._asdict() for _, sample in error_samples(errors)])


def local_slopes(errors: Any, *, steps: Any = None, decades: float = 1.0) -> xr.Dataset:
    """Return the `exponent` around each checkpoint, with its 95% interval `low` to `high`.

    Each fit spans `decades` centred on its checkpoint, less at the ends, and at least the
    checkpoints on either side. Step 0 has none.
    """
    errors = as_errors(errors, steps)
    reach = 10 ** min(as_number(decades, "decades", above=0) / 2, 30) * SLACK
    steps = steps_of(errors)
    window_columns(steps, None)
    cells = []
    for _, sample in error_samples(errors):
        fits = np.full((len(steps), 3), np.nan)
        for column in np.flatnonzero(steps > 0):
            near = (steps >= steps[column] / reach) & (steps <= steps[column] * reach)
            near[max(column - 1, 0) : column + 2] = True
            fits[column] = slope(sample, np.flatnonzero(near & (steps > 0)))
        cells.append(dict(zip(("exponent", "low", "high"), fits.T, strict=True)))
    return gather(errors, cells)


def find_plateau(errors: Any, *, steps: Any = None) -> xr.Dataset:
    """Say whether the mean error has stopped moving, at what level, and since when.

    `plateau` is true when the 95% interval for the exponent over the last decade lies within ±0.25
    and reaches within ±0.05. Then `level`, from `low` to `high`, is the mean over that decade, and
    `onset` is the step from which the mean stays within 10% of it, allowing for noise. Otherwise
    those are NaN. A decay as slow as 1/ln T can pass for a plateau.
    """
    errors = as_errors(errors, steps)
    window_columns(steps_of(errors), None)
    cells = []
    for _, sample in error_samples(errors):
        level = low = high = onset = np.nan
        if plateau := is_flat(sample):
            decade = sample.select(_from(sample.steps, sample.steps[-1] / 10))
            level, low, high = (x[0] for x in mean_interval(decade.pooled()))
            band = mean_interval(sample, 0.999)
            away = np.flatnonzero((band.low > 1.1 * level) | (band.high < level / 1.1))
            onset = sample.steps[min(int(away.max(initial=-1)) + 1, len(sample.steps) - 1)]
        cells.append({"plateau": plateau, "level": level, "low": low, "high": high, "onset": onset})
    return gather(errors, cells)


def window_columns(steps: Floats, window: Any) -> Any:
    """Return the checkpoints in a user's window, or None for the default; or refuse the window."""
    if np.count_nonzero(steps) < 2:
        raise InputError("A rate needs at least two checkpoints after step 0. Record more of them.")
    if window is None:
        return None
    ends = as_numbers(window, "window")
    if ends.shape != (2,) or not ends[0] < ends[1]:
        raise InputError(f"window must be (first, last) with first below last, not {window!r}.")
    columns = np.flatnonzero((steps > 0) & (steps * SLACK >= ends[0]) & (steps / SLACK <= ends[1]))
    if len(columns) < 2:
        raise InputError(
            f"The window {ends[0]:g} to {ends[1]:g} holds fewer than two checkpoints."
            f" They run from step {steps[0]:g} to {steps[-1]:g}: widen it."
        )
    return columns


def fit(sample: Sample, columns: Any = None) -> Rate:
    """Fit one cell over `columns`, or over the default window."""
    columns = default_columns(sample) if columns is None else columns
    first, last = sample.steps[columns[[0, -1]]].tolist()
    return Rate(*slope(sample, columns), first, last, sample.diverged, is_flat(sample))


def slope(sample: Sample, columns: Any) -> Interval:
    return log_contrast(sample, _slope_weights(sample.steps, columns))


def is_flat(sample: Sample) -> bool:
    _, low, high = slope(sample, _from(sample.steps, sample.steps[-1] / 10))
    return bool(-0.25 < low < BEND and -BEND < high < 0.25)


def default_columns(sample: Sample) -> Any:
    """Return the default window. It never looks at the exponent that anyone hopes for.

    A curve bends when the slopes of a window's two halves differ by more than `BEND` and by more
    than 3.5 standard errors. Then the start moves on, a quarter of a decade at a time, until they
    are within one standard error: stopping as soon as the bend is no longer proven would keep
    most of it.
    """
    steps = sample.steps
    latest = steps[-1] / 10
    start, allowed = min(max(100.0, steps[-1] / 1000, steps[0]), latest), 3.5
    while start * SLACK < latest:
        columns = _from(steps, start)
        if len(columns) <= 3:
            return columns
        logs = np.log(steps[columns])
        middle = np.clip(np.abs(logs - (logs[0] + logs[-1]) / 2).argmin(), 1, len(logs) - 2)
        early, late = columns[: middle + 1], columns[middle:]
        weights = (_slope_weights(steps, early) - _slope_weights(steps, late))[columns]
        with np.errstate(all="ignore"):
            bend = abs(np.log(sample.mean[columns]) @ weights)
            error = np.linalg.norm(sample.shares[:, columns] / sample.mean[columns] @ weights)
        if not bend > np.fmax(BEND, allowed * error):
            return columns
        start, allowed = start * 10**0.25, 1.0
    return _from(steps, latest)


def _from(steps: Floats, start: float) -> Any:
    """Return the checkpoints from `start` on, and at least the last three after step 0."""
    keep = steps * SLACK >= start
    keep[-3:] = True
    return np.flatnonzero(keep & (steps > 0))


def _slope_weights(steps: Floats, columns: Any) -> Floats:
    """Return the weights whose product with a curve's logarithm is its least-squares slope."""
    centred = np.log(steps[columns]) - np.log(steps[columns]).mean()
    weights = np.zeros(len(steps))
    weights[columns] = centred / (centred @ centred)
    return weights
