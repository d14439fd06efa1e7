"""`solve`: a sweep's exact answers, with no simulation."""

import dataclasses
import warnings
from typing import Any

from jaxgtd.errors import SweepWarning, located
from jaxgtd.papers.theorems.zou_constants import solved_entries
from jaxgtd.sweeps.config.description import Description, SweepLike, describe
from jaxgtd.sweeps.config.tables import holds, merged
from jaxgtd.sweeps.exact.solutions import UNSTATED_STEPS, exact_answers
from jaxgtd.sweeps.execution.devices import on_host
from jaxgtd.sweeps.planning.plan import experiment_notes, make_plan, worded


def _completed(description: Description) -> Description:
    """Fill in what only a simulation needs, so that a file with just a [problem] can be solved."""
    cases = []
    for case in description.cases:
        swept = {axis.key for axis in case.axes}
        defaults: dict[str, object] = {"steps": UNSTATED_STEPS, "dtype": "float64"}
        defaults["step_size"] = {} if holds(case.table, ("step_size", "schedule")) else {"scale": 1}
        named = [(section, "name") for section in ("algorithm", "recursion")]
        if not any(holds(case.table, key) or key in swept for key in named):
            # TD has the problem's own fixed point. No step is traced, so it serves a saddle too.
            defaults["algorithm"] = {"name": "td"}
        cases.append(dataclasses.replace(case, table=merged(defaults, case.table)))
    return dataclasses.replace(description, cases=tuple(cases))


@on_host()
def solve(sweep: SweepLike) -> list[dict[str, Any]]:
    """Return the exact answers for each of a sweep's problems, with no simulation.

    Args:
        sweep: The path of a sweep file, or a dict shaped like one. A [problem] is enough.

    Returns:
        A dict of arrays and numbers for each problem, and for each fixed point that the sweep's
        learners have on it. What cannot be computed is None, with the reason under "skipped".

    >>> solve({"problem": "boyan"})[0]["fixed_point"].round(6) + 0
    array([-24., -16.,  -8.,   0.])
    """
    plan = make_plan(_completed(describe(sweep)))
    notes = experiment_notes(plan)
    with located(plan.description.origin):
        answers = exact_answers(plan, solved_entries)
    for note in worded(notes):
        warnings.warn(note, SweepWarning, stacklevel=3)
    return answers
