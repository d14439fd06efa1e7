"""What a user should know about a sweep before it runs."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgtd.errors import Unavailable
from jaxgtd.problems.saddle import SaddleProblem
from jaxgtd.sweeps.cells import Cell
from jaxgtd.sweeps.plan import Plan
from jaxgtd.theory.solution import squared_norms

_PARTS = ("problem", "algorithm")
# Far above float32's last bit, since gradient learners move θ by much less than α δφ.
# scripts/rounding.py checks it against float64 runs on the same samples.
_FINEST_UPDATE = 2.0**-16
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
    if limits.theory is not None and limits.theory.crowded:
        text = "there are probably more fixed points than were found, so errors may be overstated."
        plan.note(cell, text, _PARTS)
    if limits.roots and not limits.roots[0].stable and not hasattr(cell.learner, "auxiliary"):
        plan.note(cell, "no stable fixed point was found, so the error need not fall.", _PARTS)
    if isinstance(cell.problem, SaddleProblem) or (radius := cell.algorithm.radius) is None:
        return
    norm = min(float(np.linalg.norm(solution.fixed_point)) for solution in limits.solutions)
    if norm > radius:
        text = f"the fixed point has norm {norm:.3g}, outside the ball of radius {radius:g}"
        plan.note(cell, f"{text}, so the error cannot vanish.", _PARTS)


def _relative_update(plan: Plan, cell: Cell) -> float:
    """Return the size of δφ at the fixed point, over the fixed point's; ½ where unknown."""
    limits: Any = plan.optional(plan.exact.limits, cell)
    if limits is None or isinstance(cell.problem, SaddleProblem):
        return 0.5

    def compute() -> float:
        solution, problem = limits.solutions[0], limits.chain.problem
        edges, values = problem.edges, solution.features @ solution.fixed_point
        here, ahead = edges.state, values
        if limits.roots:
            here = edges.state * problem.actions + edges.action
            ahead = (limits.roots[0].judged * values.reshape(problem.states, -1)).sum(axis=1)
        errors = edges.reward + problem.edge_discounts * ahead[edges.next_state] - values[here]
        update = limits.chain.edge_law @ (errors**2 * squared_norms(solution.features)[here])
        size = squared_norms(solution.fixed_point)
        return float(np.sqrt(update / size)) if size else np.inf

    return plan.exact.once(("update", limits), compute)


def _rounding_note(plan: Plan, cell: Cell) -> None:
    if cell.dtype != "float32" or cell.steps < _LONG_RUN or not cell.algorithm.has_step_size:
        return
    rule = cell.step_size
    last = rule.scale * (cell.steps + rule.offset) ** -rule.power
    if rule.schedule is not None:
        last *= float(rule.schedule(jnp.int32(cell.steps - 1)))
    if 0 < last * max(_relative_update(plan, cell), 1e-30) < _FINEST_UPDATE:
        text = "the last updates are so small that float32's rounding may take over"
        plan.note(cell, f'{text}, which looks like a plateau. Set dtype = "float64".')


def advise(plan: Plan) -> None:
    for cell in plan.cells:
        _limit_notes(plan, cell)
        _rounding_note(plan, cell)
