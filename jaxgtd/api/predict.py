"""`predict`: what a sweep's error will do, with no simulation."""

import warnings

import numpy as np
import xarray as xr

from jaxgtd.errors import SweepWarning, located
from jaxgtd.sweeps.config.description import SweepLike, describe
from jaxgtd.sweeps.exact.cell_prediction import Prediction
from jaxgtd.sweeps.exact.predictions import Predictions
from jaxgtd.sweeps.execution.devices import on_host
from jaxgtd.sweeps.planning.plan import experiment_notes, make_plan, worded

FORMAT_VERSION = 1
# The operations that one call may spend.
WORK = 2e10
_MOST_ENTRIES = 100_000_000  # in the covariances of all cells


@on_host()
def predictions(sweep: SweepLike) -> Predictions:
    plan = make_plan(describe(sweep))
    notes = experiment_notes(plan)
    with located(plan.description.origin):
        found = Predictions(plan, WORK)
        found.complete()
    for note in worded(notes):
        warnings.warn(note, SweepWarning, stacklevel=4)
    return found


def predict(sweep: SweepLike) -> xr.Dataset:
    """Return what the mean `squared_error` of each cell will be, laid out like a result.

    Args:
        sweep: The path of a sweep file, or a dict shaped like one.

    Returns:
        A Dataset. For large T the error is `constant` · T^`exponent`, and it tends to `floor`.
        `squared_error` is its exact value at each checkpoint. `covariance` is the matrix over the
        weights whose trace is `constant`, and `bias` is the limit of E θ − θ*. `source` says
        whether the learner stated its theory, or its update was differentiated. What is not known
        is NaN, and `reason` says why.

    >>> steps = {"scale": 0.5, "power": 0.7}
    >>> found = predict({"steps": 100, "problem": "boyan", "algorithm": "td", "step_size": steps})
    >>> float(found.exponent), found.squared_error.dims
    (-0.7, ('step',))
    """
    found = predictions(sweep)
    plan = found.plan
    size = max(cell.experiment.features for cell in plan.cells)
    variables = {
        "exponent": found.table(lambda each: each.asymptote.exponent),
        "constant": found.table(lambda each: each.asymptote.constant),
        "reason": found.table(lambda each: each.reason, blank=""),
        "squared_error": found.table(lambda each: each.errors, step=len(plan.steps)),
        "floor": found.table(lambda each: each.asymptote.floor),
        "source": found.table(lambda each: each.model and each.model.update.source, blank=""),
    }
    coordinates = {**plan.layout.coordinates, "step": np.array(plan.steps)}
    if len(found.by_place) * size**2 <= _MOST_ENTRIES:
        variables["bias"] = found.table(Prediction.bias, feature=size)
        variables["covariance"] = found.table(
            Prediction.covariance, feature=size, other_feature=size
        )
        coordinates |= {"feature": np.arange(size), "other_feature": np.arange(size)}
    # A setting of the user's, such as a bias, keeps its name.
    variables = {f"predicted_{k}" if k in coordinates else k: v for k, v in variables.items()}
    return xr.Dataset(variables, coordinates, {"format_version": FORMAT_VERSION})
