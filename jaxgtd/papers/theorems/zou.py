"""The bounds of Zou, Xu and Liang (2019), for a sweep's cells."""

import functools

import numpy as np

from jaxgtd.errors import Unavailable
from jaxgtd.papers.theorems import zou_formulas
from jaxgtd.papers.theorems.bound_table import Bound, Evaluated
from jaxgtd.papers.theorems.zou_assumptions import Assumptions
from jaxgtd.papers.theorems.zou_constants import assumptions_of
from jaxgtd.sweeps.config.cells import Cell
from jaxgtd.typing import Floats


def _certified(cell: Cell, decaying: bool, fitted: bool) -> Assumptions:
    """Return the cell's assumptions, if they hold and it runs the theorem's own algorithm."""
    experiment, step = cell.experiment, cell.step_size
    given, learner = assumptions_of(experiment), experiment.algorithm.learner
    given.require()
    if experiment.algorithm.average != "none" or learner.optimizer is not None:
        raise Unavailable("it is about the last weights of plain updates: no average or optimizer.")
    if experiment.sampling.breaks_trajectory:
        raise Unavailable("it is about one unbroken trajectory.")
    if experiment.task.fixed_point is not None:
        raise Unavailable("it is about the distance to θ*, not to a fixed_point that is given.")
    if np.linalg.norm(experiment.initial_weights) > given.R:
        raise Unavailable("the initial weights lie outside the ball.")
    if isinstance(learner.period, tuple):
        raise Unavailable("the paper gives no bound for a period that varies.")
    if learner.period > 1 and not fitted:
        raise Unavailable("it is about period 1. Theorem 3 is about longer ones.")
    if step.schedule is not None or step.power != decaying or (decaying and step.offset != 1):
        wanted = "scale/(t + 1): power 1, offset 1" if decaying else "constant: power 0"
        raise Unavailable(f"the step size must be {wanted}, and no schedule.")
    return given


def _evaluate(
    cell: Cell, steps: Floats, delta: float, *, decaying: bool, fitted: bool
) -> Evaluated:
    given, scale = _certified(cell, decaying, fitted), cell.step_size.scale
    period = cell.experiment.algorithm.learner.period
    first_error = float(np.sum((cell.experiment.initial_weights - given.weights) ** 2))
    if decaying and fitted:
        bound = zou_formulas.theorem_3_decaying(given, steps, scale, period)
    elif fitted:
        bound = zou_formulas.theorem_3_constant(given, steps, scale, first_error, period)
    elif decaying:
        bound = zou_formulas.theorem_1(given, steps, scale)
    else:
        bound = zou_formulas.theorem_2(given, steps, scale, first_error)
    constants = {"C": given.C, "G": given.G, "lambda": given.lam, "w_s": given.w_s}
    constants |= given.ergodicity._asdict()
    return Evaluated(bound.values, bound.largest_error, constants | {"tau_0": bound.tau_0})


def _bound(theorem: str, *, decaying: bool, fitted: bool) -> Bound:
    evaluate = functools.partial(_evaluate, decaying=decaying, fitted=fitted)
    return Bound("squared_error", f"Theorem {theorem} of Zou et al.", evaluate)


BOUNDS = {
    "zou_theorem_1": _bound("1", decaying=True, fitted=False),
    "zou_theorem_2": _bound("2", decaying=False, fitted=False),
    "zou_theorem_3_decaying": _bound("3(1)", decaying=True, fitted=True),
    "zou_theorem_3_constant": _bound("3(2)", decaying=False, fitted=True),
}
