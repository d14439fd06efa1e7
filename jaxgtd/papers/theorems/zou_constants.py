"""The constants of Zou, Xu and Liang (2019) for a sweep's learner and problem."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxgtd.algorithms import SARSA
from jaxgtd.algorithms.traits import Traits
from jaxgtd.errors import Unavailable, users_code
from jaxgtd.experiments.base import Entries, Experiment
from jaxgtd.experiments.exact_control import ExactControl
from jaxgtd.experiments.parts import Task, shared_by
from jaxgtd.experiments.policies import SOFTMAXES
from jaxgtd.papers.theorems import zou_assumptions
from jaxgtd.papers.theorems.ergodicity import LEAST_RHO, Ergodicity, uniform_ergodicity
from jaxgtd.papers.theorems.zou_assumptions import Assumptions
from jaxgtd.problems import FiniteProblem
from jaxgtd.theory.solutions.control import ControlTheory
from jaxgtd.typing import Floats
from jaxgtd.values import number


def _least_probabilities(theory: ControlTheory, learner: SARSA, spread: float) -> Floats:
    """Return [S, A] probabilities that the policy keeps to or exceeds, all over the ball."""
    at_origin, _ = theory.policy(np.zeros(theory.features.shape[2]))
    if (lipschitz := learner.lipschitz(spread)) == 0:
        return at_origin
    name, beta, epsilon = learner.named_policy() or ("", 0.0, 0.0)
    radius, actions = learner.radius or np.inf, theory.problem.actions
    least = np.maximum(at_origin - (lipschitz or np.inf) * radius, epsilon / actions)
    if name in SOFTMAXES:
        odds = np.exp(-beta * spread * radius)
        least = np.full_like(least, epsilon / actions + (1 - epsilon) * odds / (odds + actions - 1))
    return least * theory.problem.allowed


def _stated_ergodicity(task: Task) -> Ergodicity:
    # A quadrature's m and ρ need not hold between its nodes.
    if task.traits.ergodicity is None:
        raise Unavailable(f"{type(task.problem).__name__} has no ergodicity() to give m and ρ.")
    with users_code("ergodicity"):
        m, rho = task.traits.ergodicity()
        rho = number("ergodicity's ρ", rho, least=0, most=1)
    if rho == 1:
        raise Unavailable("no m and ρ are known that hold for every policy in the ball.")
    return Ergodicity(number("ergodicity's m", m, above=0), max(rho, LEAST_RHO))


def _sarsa(experiment: Experiment) -> ExactControl:
    if experiment.traits.theory.method != "sarsa" or not isinstance(experiment.exact, ExactControl):
        raise Unavailable(f"it is about SARSA, not {experiment.algorithm.name}.")
    return experiment.exact


def _assumptions_at(exact: ExactControl, limit: Floats) -> Assumptions:
    learner, problem, theory = exact.algorithm.learner, exact.task.problem, exact.theory()
    spread = zou_assumptions.feature_spread(theory)

    def ergodicity() -> Ergodicity:
        if not isinstance(problem, FiniteProblem):
            return _stated_ergodicity(exact.task)
        return uniform_ergodicity(problem, _least_probabilities(theory, learner, spread))

    with users_code("the policy's lipschitz"):
        return Assumptions(theory, limit, learner.radius, learner.lipschitz(spread), ergodicity)


@shared_by(lambda each: (each.task, each.algorithm))
def assumptions_of(experiment: Experiment) -> Assumptions:
    """Return the paper's assumptions, at the first fixed point."""
    exact = _sarsa(experiment)
    return _assumptions_at(exact, exact.fixed_points().roots[0].weights)


def _largest_inverse_temperature(experiment: Experiment) -> float:
    """Return the edge of Assumption 2 for the experiment's problem, radius and kind of softmax."""
    algorithm = experiment.algorithm
    if algorithm.traits.policy is None or algorithm.traits.policy.name not in SOFTMAXES:
        raise Unavailable("the policy has no inverse temperature.")

    def at(beta: float) -> Assumptions:
        learner = dataclasses.replace(algorithm.learner, inverse_temperature=beta)
        other = dataclasses.replace(algorithm, learner=learner, traits=Traits.of(learner))
        exact = _sarsa(dataclasses.replace(experiment, algorithm=other))
        return _assumptions_at(exact, exact.theory().root_near(np.zeros(experiment.features)))

    return zou_assumptions.largest_inverse_temperature(at)


def solved_entries(experiment: Experiment, last_step_size: Callable[[], float]) -> Entries:
    """Return what the paper adds to `jaxgtd.solve`."""
    if experiment.traits.theory.method != "sarsa":
        return {}
    return {"assumptions": lambda: _constants(experiment, last_step_size)}


def _constants(experiment: Experiment, last_step_size: Callable[[], float]) -> Entries:
    given = assumptions_of(experiment)
    return {
        "hold": lambda: not given.failures,
        "failed": lambda: given.failures,
        "m": lambda: given.ergodicity.m,
        "rho": lambda: given.ergodicity.rho,
        "C": lambda: given.C,
        "G": lambda: given.G,
        "lambda": lambda: given.lam,
        "w_l": lambda: -given.w_l,
        "w_s": lambda: given.w_s,
        "tau_0": lambda: given.ergodicity.time(last_step_size()),
        "assumption_2": lambda: given.w_s > 0,
        "largest_inverse_temperature": lambda: _largest_inverse_temperature(experiment),
        "step_size": lambda: {"scale": given.least_scale, "power": 1.0, "offset": 1.0},
        "lemma_1_radius": lambda: given.lemma_1_radius,
    }
