"""`bounds`: the papers' bounds on a sweep's errors, with no simulation."""

import warnings

import xarray as xr

from jaxgtd.errors import SweepWarning, located
from jaxgtd.papers.theorems.bounds import with_constants
from jaxgtd.sweeps.config.description import SweepLike, describe
from jaxgtd.sweeps.execution.devices import on_host
from jaxgtd.sweeps.planning.plan import experiment_notes, make_plan, worded


@on_host()
def bounds(sweep: SweepLike) -> xr.Dataset:
    """Return the bounds that a sweep's `bounds` names, or else all that apply.

    Args:
        sweep: The path of a sweep file, or a dict shaped like one.

    Returns:
        A Dataset. Each bound is `bound_{metric}_{name}` over (axes..., step), and is NaN where its
        assumptions fail. Its constants are `{name}_{constant}`, and it is vacuous wherever it
        reaches `{name}_largest_error`.
    """
    plan = make_plan(describe(sweep))
    notes = experiment_notes(plan)
    with located(plan.description.origin):
        found, remarks = with_constants(plan)
    for note in (lines := worded([*notes, *remarks])):
        warnings.warn(note, SweepWarning, stacklevel=3)
    return found.assign_attrs(notes="\n".join(lines))
