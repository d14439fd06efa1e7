"""The bounds of Zou, Xu and Liang (2019), for a sweep's cells."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxgtd.algorithms import SARSA
from jaxgtd.errors import Unavailable, users_code
from jaxgtd.problems.arrays import Floats
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.sweeps.bound_table import Bound, Evaluated
from jaxgtd.sweeps.cells import Cell
from jaxgtd.sweeps.exact import Exact, policy_of
from jaxgtd.theory import assumptions, sarsa_bounds
from jaxgtd.theory.assumptions import Assumptions
from jaxgtd.theory.control import ControlTheory
from jaxgtd.theory.ergodicity import LEAST_RHO, Ergodicity, uniform_ergodicity
from jaxgtd.values import number

_SOFTMAXES = ("softmax", "epsilon_softmax")


def _least_probabilities(theory: ControlTheory, learner: SARSA, spread: float) -> Floats:
    """Return [S, A] probabilities that the policy keeps to or exceeds, all over the ball."""
    at_origin, _ = theory.policy(np.zeros(theory.features.shape[2]))
    radius, actions = learner.radius or np.inf, theory.problem.actions
    epsilon = learner.epsilon if "epsilon" in learner._policy_settings() else 0.0
    if (lipschitz := learner._lipschitz(spread)) == 0:
        return at_origin
    if learner.policy in _SOFTMAXES:
        odds = np.exp(-learner.inverse_temperature * spread * radius)
        least = epsilon / actions + (1 - epsilon) * odds / (odds + actions - 1)
        return np.full_like(at_origin, least)
    return np.maximum(at_origin - (lipschitz or np.inf) * radius, epsilon / actions)


def _stated_ergodicity(problem: Any) -> Ergodicity:
    # A quadrature's m and ρ need not hold between its nodes.
    if not hasattr(problem, "ergodicity"):
        raise Unavailable(f"{type(problem).__name__} has no ergodicity() to give m and ρ.")
    with users_code("ergodicity"):
        m, rho = problem.ergodicity()
        rho = number("ergodicity's ρ", rho, least=0, most=1)
    if rho == 1:
        raise Unavailable("no m and ρ are known that hold for every policy in the ball.")
    return Ergodicity(number("ergodicity's m", m, above=0), max(rho, LEAST_RHO))


def _assumptions(cell: Cell, theory: ControlTheory, learner: SARSA, limit: Floats) -> Assumptions:
    spread = assumptions.feature_spread(theory)

    def ergodicity() -> Ergodicity:
        if not isinstance(cell.problem, FiniteProblem):
            return _stated_ergodicity(cell.problem)
        return uniform_ergodicity(cell.problem, _least_probabilities(theory, learner, spread))

    with users_code("the policy's lipschitz"):
        return Assumptions(theory, limit, learner.radius, learner._lipschitz(spread), ergodicity)


def assumptions_of(cell: Cell, exact: Exact) -> Assumptions:
    """Return the paper's assumptions at the cell's first fixed point."""
    if type(cell.learner) is not SARSA:
        raise Unavailable(f"it is about SARSA, not {type(cell.learner).__name__}.")
    limit, theory = exact.limits(cell).roots[0].weights, exact.control(cell)
    key = "assumptions", cell.task, id(cell.learner)
    return exact.once(key, lambda: _assumptions(cell, theory, cell.learner, limit))


def largest_inverse_temperature(cell: Cell, exact: Exact) -> float:
    """Return the edge of Assumption 2 for the cell's problem, radius and kind of softmax."""
    if cell.learner.policy not in _SOFTMAXES:
        raise Unavailable("the policy has no inverse temperature.")
    problem = exact.finite(cell.problem)

    def at(beta: float) -> Assumptions:
        learner = dataclasses.replace(cell.learner, inverse_temperature=beta)
        theory = ControlTheory(problem, policy_of(learner, problem, exact.token))
        return _assumptions(cell, theory, learner, theory.root_near(np.zeros(cell.features)))

    return assumptions.largest_inverse_temperature(at)


def _certified(cell: Cell, exact: Exact, decaying: bool, fitted: bool) -> Assumptions:
    """Return the cell's assumptions, if they hold and it runs the theorem's own algorithm."""
    given, learner, step = assumptions_of(cell, exact), cell.learner, cell.step_size
    given.require()
    if cell.algorithm.average != "none" or learner.optimizer is not None:
        raise Unavailable("it is about the last weights of plain updates: no average or optimizer.")
    if cell.task.fixed_point is not None:
        raise Unavailable("it is about the distance to θ*, not to a fixed_point that is given.")
    if np.linalg.norm(cell.initial_weights) > given.R:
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
    cell: Cell, exact: Exact, steps: Floats, delta: float, *, decaying: bool, fitted: bool
) -> Evaluated:
    given, scale = _certified(cell, exact, decaying, fitted), cell.step_size.scale
    period = cell.learner.period
    first_error = float(np.sum((cell.initial_weights - given.weights) ** 2))
    if decaying and fitted:
        bound = sarsa_bounds.theorem_3_decaying(given, steps, scale, period)
    elif fitted:
        bound = sarsa_bounds.theorem_3_constant(given, steps, scale, first_error, period)
    elif decaying:
        bound = sarsa_bounds.theorem_1(given, steps, scale)
    else:
        bound = sarsa_bounds.theorem_2(given, steps, scale, first_error)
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
