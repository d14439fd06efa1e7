"""A learner near its limit, in the terms that predictions are made from."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from jaxgtd.errors import Unavailable
from jaxgtd.theory.chains.chain import Chain
from jaxgtd.theory.chains.streams import (
    covariance_cost,
    edge_stream,
    long_run,
    pair_stream,
    require_noise,
)
from jaxgtd.theory.predictions.asymptotes import Linearisation
from jaxgtd.theory.predictions.floors import StationaryMoments
from jaxgtd.theory.predictions.moments import Process, minimal_realisation
from jaxgtd.theory.solutions.control import Root
from jaxgtd.theory.solutions.solution import RANK_TOLERANCE, Solution
from jaxgtd.theory.work import PRODUCT, Budget
from jaxgtd.typing import Floats

STATED, DIFFERENTIATED = "stated theory", "derivatives of the update"
COVARIANCE = "the noise's covariance"
_ROUNDING = 1e-10


def above_rounding(errors: Floats, *sizes: Floats) -> bool:
    """Say whether `errors` are more than the rounding of numbers as large as `sizes`."""
    return bool(np.abs(errors).max() > _ROUNDING * max(np.abs(size).max() for size in sizes))


class Model(Linearisation):
    """The mean update comes at once. The noise is paid for from `budget`, when it is asked for.

    Args:
        matrix: A, over all the coordinates z, which start with the weights.
        basis: Orthonormal columns for the part of z that counts. The first are `directions`.
        directions: Orthonormal rows for the directions of the weights that the error measures.
        limit: z*.
        noise: Makes Γ, over z. None where every sample agrees on z*.
        budget: What all further work is paid from.
    """

    source = STATED
    wanders = False  # whether samples move θ along a set of solutions, so that it has no limit
    first_order = True  # whether an update is the step size times a function of z and the sample
    unbiased = False  # whether a constant step is known to leave no bias
    is_affine = True  # whether an update that is unstable here is so everywhere
    # By what share the real update departs from the model, among runs with steps of a given size.
    departure: Callable[[float], float] | None = None
    has_curve, no_curve = False, "the update is not linear."  # an exact one, or why not

    def __init__(
        self,
        matrix: Floats,
        basis: Floats,
        directions: Floats,
        limit: Floats,
        noise: Callable[[], Floats] | None,
        budget: Budget,
    ) -> None:
        super().__init__(basis.T @ matrix @ basis, len(directions), noise is not None, budget)
        self.basis, self.directions, self.limit, self._noise = basis, directions, limit, noise
        self.limit_offset = np.zeros(len(directions))  # z* − θ*: 0 for every built-in learner

    @cached_property
    def _covariance(self) -> Floats:
        assert self._noise is not None
        return self.basis.T @ self._noise() @ self.basis

    def covariance(self) -> Floats:
        return self._covariance

    def drift(self) -> Floats:
        if self.unbiased:
            return np.zeros(len(self.matrix))
        raise Unavailable("the bias that the steps leave in this learner is not known.")

    def start(self) -> Floats:
        raise Unavailable("the bias that the start leaves in this learner's average is not known.")

    def step_limits(self) -> tuple[float, float]:
        """Return a step below which the mean update is stable, and one above which it is not."""
        if not self.first_order:
            return math.nan, math.inf
        limit = float((2 * self.rates.real / np.abs(self.rates) ** 2).min())
        return limit, limit

    def growth(self, sizes: Floats) -> Floats:
        """Return [step, mode] factors by which steps of these sizes multiply the mean."""
        return np.abs(1 - np.outer(sizes, self.rates))

    def withhold_curve(self, reason: str) -> None:
        self.has_curve, self.no_curve = False, reason

    # A `LinearModel` knows the rest.

    @property
    def process(self) -> Process:
        raise Unavailable(self.no_curve)

    def stationary(self, size: float) -> StationaryMoments | None:
        raise Unavailable(self.no_curve)

    def is_stable(self, size: float) -> bool:
        raise Unavailable(self.no_curve)

    def stable_step(self, unstable: float) -> float:
        raise Unavailable(self.no_curve)

    def reach(self, total: float, squares: float) -> float:
        return math.inf

    def release(self) -> None:
        """Let go of the large arrays that a test of stability made."""


class FixedPointModel(Model):
    """A learner that is measured by its distance to the solutions of Aθ = b.

    Updates can add the rows of `inputs` to z.
    """

    def __init__(
        self,
        matrix: Floats,
        inputs: Floats,
        limit: Floats,
        noise: Callable[[], Floats] | None,
        solution: Solution,
        budget: Budget,
    ) -> None:
        free, size = solution.free_directions, solution.b.size
        if len(free) == size:
            raise Unavailable("A is 0, so all weights are solutions.")
        directions = np.linalg.svd(free)[2][len(free) :] if len(free) else np.eye(size)
        basis = minimal_realisation(matrix[None], inputs, directions)
        super().__init__(matrix, basis, directions, limit, noise, budget)
        self.solution, moments = solution, solution.C
        self.wanders = np.trace(free @ moments @ free.T) > RANK_TOLERANCE**0.5 * np.trace(moments)
        limit_offset, scale = (
            directions @ (limit[:size] - solution.fixed_point),
            np.abs(solution.values),
        )
        if np.linalg.norm(limit_offset) > 1e-7 * max(
            np.linalg.norm(limit), 1e-6 * np.nanmax(scale)
        ):
            self.limit_offset = limit_offset


def control_model(root: Root, bootstrap: str, budget: Budget) -> Model:
    """Return SARSA, Expected SARSA or Q-learning. A holds the policy's response to the weights."""
    if root.jacobian is None:
        raise Unavailable("the mean update's matrix is too large for the work limit.")
    chain, size = root.chain, root.weights.size
    problem, edges = chain.problem, chain.problem.edges
    values = problem.action_features @ root.weights
    ahead = values if bootstrap == "sampled" else (root.judged * values).sum(1, keepdims=True)
    # [edge, next action], or [edge, 1] where the next action does not matter.
    errors = (edges.reward - values[edges.state, edges.action])[:, None]
    errors = errors + problem.edge_discounts[:, None] * ahead[edges.next_state]

    def noise() -> Floats:
        cost = covariance_cost(errors.size, problem.states * errors.shape[1], size)
        budget.spend(cost, COVARIANCE, errors.size * size)
        if bootstrap == "sampled":
            stream, edge, action = pair_stream(chain)
        else:
            stream, edge = edge_stream(chain, False, 0.0)
            kept = np.flatnonzero(stream.distribution)
            stream, edge, action = stream.only(kept), edge[kept], 0 * kept
        features = problem.action_features[edges.state[edge], edges.action[edge]]
        return long_run(stream, errors[edge, action, None] * features)

    taken = chain.policy[edges.next_state] > 0 if bootstrap == "sampled" else True
    moving = np.count_nonzero(problem.action_features, axis=2)[edges.state, edges.action, None] > 0
    noisy = above_rounding(
        (errors * taken * moving)[chain.edge_distribution > 0], values, edges.reward
    )
    inputs = np.zeros((0, size))
    return FixedPointModel(
        -root.jacobian, inputs, root.weights, noise if noisy else None, root.solution, budget
    )


def saddle_model(
    matrix: Floats,
    limit: Floats,
    updates: Floats,
    chain: Chain,
    independent: bool,
    hold: float,
    budget: Budget,
) -> Model:
    """Return a learner on a saddle problem, given each recurrent state's update at the limit."""

    def noise() -> Floats:
        # A sample is a state here, and dense chains are usual, so the edges are never listed.
        states = chain.recurrent
        distribution, ahead = chain.stationary[states], updates
        if not independent:
            budget.spend(PRODUCT * states.size**3, COVARIANCE)
            ahead = np.linalg.solve(
                np.eye(states.size) - chain.matrix(states) + distribution, updates
            )
        half = (distribution[:, None] * updates).T @ (ahead / (1 - hold) - updates / 2)
        return require_noise(half + half.T, float(distribution @ (updates**2).sum(axis=1)))

    noisy, identity = above_rounding(updates, matrix @ limit), np.eye(limit.size)
    model = Model(matrix, identity, identity, limit, noise if noisy else None, budget)
    model.unbiased, model.no_curve = (
        independent and not hold,
        "it is not computed for a saddle problem.",
    )
    return model
