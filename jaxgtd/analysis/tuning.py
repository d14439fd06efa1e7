"""The errors of a learner that is tuned for each horizon, with no luck in the choice."""

import warnings

import numpy as np
import xarray as xr

from jaxgtd.analysis.inputs import as_errors, is_reward
from jaxgtd.errors import InputError, SweepWarning, suggestion
from jaxgtd.typing import Floats


def _sums_of_others(values: Floats) -> Floats:
    """Sum the last axis but for each entry in turn. Subtracting a huge one would lose the rest."""
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(1, 1)])
    return padded.cumsum(-1)[..., :-2] + padded[..., ::-1].cumsum(-1)[..., ::-1][..., 2:]


def _dimension(errors: xr.DataArray, over: str) -> str:
    known = {str(k): str(v.dims[0]) for k, v in errors.coords.items() if v.ndim == 1}
    known |= {str(dim): str(dim) for dim in errors.dims}
    known = {name: dim for name, dim in known.items() if dim not in ("seed", "step")}
    if over not in known:
        raise InputError(f'errors has no axis "{over}". {suggestion(over, known)}')
    if known[over] == "cell" and np.unique(errors[over]).size < errors.sizes["cell"]:
        raise InputError(f"The cells differ in more than {over}. Select one case first.")
    return known[over]


def tuned(errors: xr.DataArray, over: str = "scale") -> xr.DataArray:
    """Return the errors without an axis. At each step, a seed gets the value best on the others.

    `errors.min(over)` would give each seed its own luckiest value, and so be far too low. The
    result goes into any other function, such as `fit_rate`. It warns if the best value at a late
    step is the least or the greatest, since one beyond might be better.

    Args:
        errors: A metric of a result. For a reward, the highest is the best.
        over: The axis that is tuned.

    >>> runs = [[[1.0], [9.0]], [[2.0], [2.0]]]
    >>> errors = xr.DataArray(runs, {"step": [100]}, ("scale", "seed", "step"))
    >>> tuned(errors).values.tolist()
    [[2.0], [9.0]]
    """
    errors = as_errors(errors)
    dim = _dimension(errors, over)
    if errors.sizes["seed"] < 2:
        raise InputError("Tuning on the other seeds needs at least two seeds.")
    errors = errors.transpose(dim, ..., "step", "seed")
    values = np.asarray(errors, float)
    costs = -values if is_reward(errors) else values
    with np.errstate(over="ignore"):
        best = _sums_of_others(np.where(np.isfinite(costs), costs, np.inf)).argmin(axis=0)
    if over in errors.coords and errors[over].dtype.kind in "fi" and errors.sizes[dim] > 2:
        tried, steps = errors[over].values, errors["step"].values
        late = tried[best[..., steps >= steps[-1] / 10, :]]
        if (np.isin(late, [tried.min(), tried.max()]).mean(axis=-1) > 0.5).any():
            text = (
                f"the best {over} at a late step is at the edge of those tried. Try a wider range."
            )
            warnings.warn(text, SweepWarning, stacklevel=2)
    # What was known of one value, such as `at_asymptote`, does not hold of the best.
    frame = errors.drop_vars([k for k, v in errors.coords.items() if dim in v.dims]).isel({dim: 0})
    chosen = np.take_along_axis(values, best[None], axis=0)[0]
    return frame.copy(data=chosen).transpose(..., "seed", "step")
