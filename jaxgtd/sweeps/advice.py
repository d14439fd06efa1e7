"""What a user should know about a sweep before it runs."""

import numpy as np

from jaxgtd.errors import Unavailable
from jaxgtd.problems.saddle import SaddleProblem
from jaxgtd.sweeps.cells import Cell
from jaxgtd.sweeps.plan import Plan

_PARTS = ("problem", "algorithm")
# An update smaller than this, beside weights near 1, keeps under 3 of float32's 24 bits.
_FINEST_STEP = 2.0**-21
_LONG_RUN = 1_000_000


def _limit_notes(plan: Plan, cell: Cell) -> None:
    try:
        limits = plan.exact.limits(cell)
    except Unavailable as reason:
        if plan.description.metrics is None and cell.task.fixed_point is None:
            plan.note(cell, f"no error is measured: {reason}", _PARTS)
        return
    if len(limits.solutions) > 1:
        text = f"each run is measured against the nearest of {len(limits.solutions)} fixed points."
        plan.note(cell, text, _PARTS)
    if limits.roots and not limits.roots[0].stable and not hasattr(cell.learner, "auxiliary"):
        plan.note(cell, "no stable fixed point was found, so the error need not fall.", _PARTS)
    if isinstance(cell.problem, SaddleProblem) or (radius := cell.algorithm.radius) is None:
        return
    norm = min(float(np.linalg.norm(solution.fixed_point)) for solution in limits.solutions)
    if norm > radius:
        text = f"the fixed point has norm {norm:.3g}, outside the ball of radius {radius:g}"
        plan.note(cell, f"{text}, so the error cannot vanish.", _PARTS)


def _rounding_note(plan: Plan, cell: Cell) -> None:
    if cell.dtype != "float32" or cell.steps < _LONG_RUN or not cell.algorithm.has_step_size:
        return
    if float(cell.step_size(np.int32(cell.steps - 1))) < _FINEST_STEP:  # type: ignore[arg-type]
        plan.note(
            cell,
            "the last steps are so small that float32's rounding takes over, which looks like a "
            'plateau. Set dtype = "float64".',
        )


def advise(plan: Plan) -> None:
    for cell in plan.cells:
        _limit_notes(plan, cell)
        _rounding_note(plan, cell)
