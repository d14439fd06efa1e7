"""The runs that several claims share, and the rules by which their rates are judged."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from jaxgtd.analysis.cells import at, describe, indices, labels_of
from jaxgtd.analysis.plots.styles import COLOURS
from jaxgtd.analysis.sample import quantile_scores, sample_of
from jaxgtd.analysis.slopes import columns_from, slope
from jaxgtd.papers.studies.criteria import Judgement, all_of, log_slope, within
from jaxgtd.papers.studies.study import NOT_SUPPORTED, Study

LEVEL = 0.95  # 1 − δ, at the bounds' default δ
EXPERIMENT_STEPS = {"constant": "α = 0.001", "root": "α = 0.015/√t", "inverse": "α = 0.03/t"}
_TOLERANCE = 0.1


class RunsOfSchedule(NamedTuple):
    """GTD and GTD2, on policy and off, under one of the paper's step sizes."""

    name: str
    sweep: str
    runs: xr.Dataset  # the metrics and bounds, with the bounds' constants


def with_constants(study: Study, sweep: str) -> xr.Dataset:
    return study.run(sweep).assign(study.bounds(sweep).data_vars)


def schedules(study: Study) -> list[RunsOfSchedule]:
    decaying = with_constants(study, "rates")
    return [
        RunsOfSchedule("c/√t", "rates", decaying.sel(case="root", drop=True)),
        RunsOfSchedule("c/t", "rates", decaying.sel(case="inverse", drop=True)),
        RunsOfSchedule("c/√T", "horizons", with_constants(study, "horizons")),
    ]


def window(errors: xr.DataArray, decades: int = 2) -> tuple[float, float]:
    last = float(errors["step"][-1])
    return last / 10**decades, last


def _columns(errors: xr.DataArray) -> np.ndarray:
    return columns_from(errors["step"].values, window(errors)[0], least=2)


def tolerance(reference: xr.DataArray) -> float:
    """Return how fast a ratio to `reference` may grow: 0.1, or half as fast as that falls.

    1/ln T falls so slowly that, at 0.1, an error that did not fall at all could pass.
    """
    late = reference.isel(step=_columns(reference)).transpose(..., "step")
    fall = -float(log_slope(late["step"].values, late.values).max())
    return min(_TOLERANCE, round(fall / 2, 3))


def spread(errors: xr.DataArray) -> xr.DataArray:
    """Return the distance from the median across seeds to the 1 − δ quantile."""
    ends = errors.quantile([0.5, LEVEL], "seed")
    return ends.isel(quantile=1, drop=True) - ends.isel(quantile=0, drop=True)


def spread_stays_bounded(errors: xr.DataArray, reference: xr.DataArray) -> Judgement:
    """Judge the slope of `spread` / `reference` over the last two decades, by resampling seeds."""
    columns, most, cells = _columns(errors), tolerance(reference), []
    steps, errors = errors["step"].values[columns], errors.transpose(..., "seed", "step")
    for index, labels in zip(indices(errors), labels_of(errors), strict=True):
        runs, order = at(errors, index)[:, columns], at(reference, index)[columns]
        one = Judgement(NOT_SUPPORTED, np.nan, (np.nan, np.nan), ("Some runs diverged.",))
        if np.isfinite(runs).all():
            spreads = quantile_scores(runs, LEVEL) - quantile_scores(runs, 0.5)
            value, low, high = slope(sample_of(spreads / order, steps=steps), np.arange(len(steps)))
            detail = (
                f"The slope of spread/o₂ is {value:z.3f} (95% interval {low:z.3f} to"
                f" {high:z.3f}) over steps {steps[0]:,} to {steps[-1]:,}."
            )
            one = within(value, low, high, most=most)._replace(details=(detail,))
        cells.append(one.named(describe(labels)))
    return all_of(cells)


def learners(runs: xr.Dataset) -> Iterator[tuple[xr.Dataset, dict[str, Any]]]:
    """Yield each learner's runs on policy and off, with its colour and label."""
    colours = iter(COLOURS)
    for name in runs["algorithm"].values:
        for place, policy in enumerate(("on", "off")):
            style = {"color": next(colours), "label": f"{name.upper()}, {policy} policy"}
            yield runs.sel(algorithm=name).isel(off_policy=place), style
