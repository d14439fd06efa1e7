"""What a prediction assumes of a cell. Each check raises `Unavailable` with the reason."""

import math
from collections.abc import Sequence

import numpy as np

from jaxgtd.algorithms import GDA, SARSA, ExpectedSARSA, QLearning
from jaxgtd.algorithms.two_vectors import TwoVectors
from jaxgtd.errors import Unavailable
from jaxgtd.problems.saddle import Ball, Domain, SaddleProblem
from jaxgtd.sweeps.cells import Cell
from jaxgtd.sweeps.exact import Limits
from jaxgtd.theory.asymptotes import Steps

_UPDATING = {"init", "update", "estimate", "_increments", "_step_sizes", "_moved", "_remember"}


def _changes_update(kind: type) -> bool:
    """Whether a user's class overrides the update that its parent's matrices describe."""
    for each in kind.__mro__:
        if "sample_matrices" in vars(each) or each.__module__.startswith("jaxgtd.algorithms."):
            break
        if _UPDATING & set(vars(each)):
            return True
    return False


def check_kind(cell: Cell) -> None:
    algorithm, learner, name = cell.algorithm, cell.learner, type(cell.learner).__name__
    if not algorithm.has_step_size:
        raise Unavailable(f"{name} takes no steps, and the theory is of learners that do.")
    if cell.task.fixed_point is not None:
        raise Unavailable("the error is measured from a given fixed_point, not from the limit.")
    if cell.sampling.replay:
        raise Unavailable("with replay the samples are not a small Markov chain.")
    if algorithm.traces:
        raise Unavailable("with traces or emphasis an update depends on more than one sample.")
    if getattr(learner, "optimizer", None) is not None:
        raise Unavailable("an optimizer makes the update nonlinear.")
    second = getattr(learner, "second_step_size", None)
    if cell.step_size.schedule is not None or getattr(second, "schedule", None) is not None:
        raise Unavailable("the step follows a schedule of its own, not a power of t.")
    if isinstance(cell.problem, SaddleProblem):
        if not isinstance(learner, GDA) or _changes_update(type(learner)):
            raise Unavailable(f"{name} is not plain gradient descent-ascent.")
    elif algorithm.controls:
        if not isinstance(learner, SARSA | ExpectedSARSA | QLearning) or _changes_update(
            type(learner)
        ):
            raise Unavailable(f"{name} is not SARSA, Expected SARSA or Q-learning.")
        if learner.policy in ("greedy", "epsilon_greedy"):
            raise Unavailable("the policy jumps as the weights move, so it has no Jacobian.")
    elif not hasattr(learner, "sample_matrices") or _changes_update(type(learner)):
        raise Unavailable(f"{name} does not state the sample_matrices of its update.")


def step_ratio(cells: Sequence[Cell]) -> float | None:
    """Return a second schedule's limiting ratio to the first, over a cell's horizons."""
    first = cells[0]
    if (second := getattr(first.learner, "second_step_size", None)) is None:
        return None
    if not isinstance(first.learner, TwoVectors):
        raise Unavailable("sample_matrices cannot describe a second_step_size.")
    ratios = [cell.learner.second_step_size.scale / cell.step_size.scale for cell in cells]
    if second.power != first.step_size.power or not math.isclose(min(ratios), max(ratios)):
        raise Unavailable("the two schedules have different powers, so there are two time scales.")
    return ratios[0]


def steps_of(cells: Sequence[Cell]) -> Steps:
    """Return the law of the step sizes over a cell's horizons, which are in increasing order."""
    first, last = cells[0], cells[-1]
    power = 0.0
    if first.steps != last.steps:
        shrinkage = math.log(first.step_size.scale / last.step_size.scale)
        power = round(shrinkage / math.log(last.steps / first.steps), 10)
    return Steps(last.step_size.scale * last.steps**power, last.step_size.power, power)


def check_root(limits: Limits) -> None:
    """Refuse a control learner's limit unless it is alone, and the mean update smooth there."""
    assert limits.theory is not None
    theory, root = limits.theory, limits.roots[0]
    if not root.stable:
        raise Unavailable("every fixed point that was found is unstable.")
    if len(limits.roots) > 1:
        raise Unavailable(f"there are {len(limits.roots)} stable fixed points, so no one limit.")
    acting, slopes = theory.policy(root.weights)
    if not slopes.any() and not np.allclose(acting, theory.policy(-root.weights)[0]):
        raise Unavailable("the policy jumps as the weights move, so it has no Jacobian.")
    if theory.greedy:
        features = theory.features[root.chain.recurrent]
        values = features @ root.weights
        best = np.take_along_axis(features, values.argmax(axis=1)[:, None, None], axis=1)
        tied = values >= values.max(axis=1, keepdims=True) - 1e-8 * np.abs(values).max()
        if (tied & (features != best).any(axis=2)).any():
            raise Unavailable("actions tie at the fixed point, so the greedy target has a kink.")


def _depth(point: np.ndarray, domain: Domain) -> float:
    if domain is None:
        return math.inf
    if isinstance(domain, Ball):
        return float(domain.radius - np.linalg.norm(point))
    return float(np.minimum(point - domain.low, domain.high - point).min())


def room(cell: Cell, limits: Limits, limit: np.ndarray) -> float:
    """Return how far the limit lies from where a projection would act."""
    if isinstance(problem := cell.problem, SaddleProblem):
        x, y = np.split(limit, [problem.x_size])
        depth = min(_depth(x, problem.x_domain), _depth(y, problem.y_domain))
        if depth <= 1e-9 * np.linalg.norm(limit):
            raise Unavailable("the projection is active at the limit, on a domain's edge.")
        return depth
    if (radius := cell.algorithm.radius) is None:
        return math.inf
    weights, rest = limit[: cell.features], limit[cell.features :]
    # Along the set of solutions the weights stay where they began.
    free = limits.solutions[0].free_directions
    weights = weights + free @ (cell.initial_weights - weights) @ free
    norm = float(max(np.linalg.norm(weights), np.linalg.norm(rest)))
    if norm >= radius * (1 - 1e-9):
        raise Unavailable(
            f"the projection is active at the limit, whose norm is {norm:.3g}: the radius is "
            f"{radius:g}."
        )
    return radius - norm
