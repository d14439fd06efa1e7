"""The limits of a learner that chooses its own actions: the roots of its mean update h(θ)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxgtd.errors import InputError, Unavailable
from jaxgtd.problems.arrays import Floats
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.theory.chains import Chain
from jaxgtd.theory.evaluation import state_values
from jaxgtd.theory.linear import DENSE_STATES
from jaxgtd.theory.solution import RANK_TOLERANCE, Solution

MOST_FEATURES = 512
_STARTS = 16
_ITERATIONS = 40

# From weights to [S, A] probabilities, and their [S, A, d] derivatives.
Policy = Callable[[Floats], tuple[Floats, Floats]]


class Field(NamedTuple):
    """h(θ) = b − Aθ at one θ, where A and b depend on θ through the policy."""

    h: Floats
    jacobian: Floats
    A: Floats
    b: Floats
    acting: Floats
    judged: Floats  # the policy whose value is looked ahead to


@dataclass(frozen=True, eq=False)
class Root:
    solution: Solution
    chain: Chain
    weights: Floats
    judged: Floats
    jacobian: Floats
    # κ: the least real part among the eigenvalues of −J, in the directions that updates move.
    contraction: float

    @property
    def stable(self) -> bool:
        return self.contraction > 0


class ControlTheory:
    """The mean update of SARSA or, if `greedy`, of Q-learning."""

    def __init__(self, problem: FiniteProblem, policy: Policy, greedy: bool = False) -> None:
        self.problem, self.policy, self.greedy = problem, policy, greedy
        self.features = problem.action_features
        states, actions, size = self.features.shape
        if states > DENSE_STATES or size > MOST_FEATURES:
            raise Unavailable(
                f"a control learner's fixed point is sought for at most {DENSE_STATES:,} states "
                f"and {MOST_FEATURES} features; here are {states:,} and {size:,}."
            )
        edges = problem.edges
        pair, shape = edges.state * actions + edges.action, (states * actions, states)
        self.moves = sparse.csr_array(
            (edges.probability * ~edges.terminal, (pair, edges.next_state)), shape
        )
        self.ending = np.bincount(pair, edges.probability * edges.terminal, shape[0])
        self.rewards = np.bincount(pair, edges.probability * edges.reward, shape[0])
        uniform = np.full((states, actions), 1 / actions)
        self.states = Chain(problem, uniform).reachable
        _, values, directions = np.linalg.svd(self.features[self.states].reshape(-1, size), False)
        # Orthonormal columns that span the features that can be seen.
        self.basis = directions[values > RANK_TOLERANCE**0.5 * values[0]].T

    def _greedy(self, values: Floats) -> Floats:
        best = values == values.max(axis=1, keepdims=True)
        return best / best.sum(axis=1, keepdims=True)

    def field(self, weights: Floats) -> Field:
        problem, features, live = self.problem, self.features, self.states
        states, _, size = features.shape
        flat, values = features.reshape(-1, size), features @ weights
        acting, slopes = self.policy(weights)
        judged = self._greedy(values) if self.greedy else acting

        edges, chances = problem.edges, problem.edge_chances(acting)
        moves = np.bincount(
            edges.state * states + edges.next_state, chances * ~edges.terminal, states**2
        )
        restarts = np.outer(
            (acting.ravel() * self.ending).reshape(states, -1).sum(axis=1), problem.initial
        )
        matrix = (moves.reshape(states, states) + restarts)[np.ix_(live, live)]
        fundamental = np.linalg.inv(np.eye(live.size) - matrix + problem.initial[live])
        law = np.zeros(states)
        law[live] = problem.initial[live] @ fundamental

        weighted = (law[:, None] * acting).reshape(-1, 1) * flat
        ahead = problem.discount * (self.moves @ np.einsum("sa,sad->sd", judged, features))
        a, b = weighted.T @ (flat - ahead), weighted.T @ self.rewards
        # θ also moves the policy, and through it the stationary law: a Poisson equation says how.
        updates = flat * (self.rewards + (ahead - flat) @ weights)[:, None]
        future = np.zeros((states, size))
        future[live] = (
            fundamental @ np.einsum("sa,sad->sd", acting, updates.reshape(features.shape))[live]
        )
        worth = updates + self.moves @ future + np.outer(self.ending, problem.initial @ future)
        jacobian = worth.T @ (law[:, None, None] * slopes).reshape(-1, size) - a
        if not self.greedy:
            shift = self.moves @ np.einsum("sa,sad->sd", values, slopes)
            jacobian += problem.discount * weighted.T @ shift
        return Field(b - a @ weights, jacobian, a, b, acting, judged)

    def _step(self, matrix: Floats, h: Floats) -> Floats:
        reduced = self.basis.T @ matrix @ self.basis
        return self.basis @ np.linalg.lstsq(reduced, self.basis.T @ h, rcond=RANK_TOLERANCE)[0]

    def _search(self, weights: Floats, settling: int) -> Floats | None:
        """Follow the learner for `settling` coarse steps, then take Newton's."""
        for _ in range(settling):
            field = self.field(weights)
            weights = weights + self._step(field.A, field.h) / 2
        field = self.field(weights)
        for _ in range(_ITERATIONS):
            move, size = -self._step(field.jacobian, field.h), np.linalg.norm(field.h)
            scale = np.linalg.norm(field.b) + np.linalg.norm(field.A) * np.linalg.norm(weights)
            if size <= 1e-10 * scale and np.linalg.norm(move) <= 1e-8 * (
                1 + np.linalg.norm(weights)
            ):
                return weights + move
            for share in (1, 1 / 4, 1 / 16):
                trial = self.field(weights + share * move)
                if np.linalg.norm(trial.h) < size:
                    break
            else:
                return None
            weights, field = weights + share * move, trial
        return None

    @cached_property
    def roots(self) -> list[Root]:
        """Every root found from a fixed set of starts, stable ones first. There may be others."""
        size = self.features.shape[2]
        origin = np.zeros(size)
        Chain(self.problem, self.policy(origin)[0]).recurrent  # noqa: B018 - refuses two classes
        first = self.field(origin)
        reach = 1 + np.linalg.norm(self._step(first.A, first.h))
        random = np.random.RandomState(0)
        found: list[Root] = []
        for attempt in range(_STARTS if self.states.size * size <= 20_000 else 4):
            direction = self.basis @ random.standard_normal(self.basis.shape[1])
            start = origin if attempt < 2 else direction * reach / np.linalg.norm(direction)
            try:
                with np.errstate(all="ignore"):
                    weights = self._search(start, settling=(8, 0, 8, 2)[attempt % 4])
                if weights is not None and not any(
                    root.solution.squared_error(weights) < (1e-6 * reach) ** 2 for root in found
                ):
                    found.append(self._root(weights))
            except (np.linalg.LinAlgError, InputError):
                continue  # this policy splits the chain, so it has no one stationary law
        return sorted(found, key=lambda root: (not root.stable, np.linalg.norm(root.weights)))

    def _root(self, weights: Floats) -> Root:
        field = self.field(weights)
        chain = Chain(self.problem, field.acting)
        law, flat = (
            (chain.stationary[:, None] * field.acting).ravel(),
            self.features.reshape(-1, weights.size),
        )
        values = self.rewards + self.problem.discount * (
            self.moves @ state_values(self.problem, field.judged)
        )
        solution = Solution(field.A, field.b, flat.T @ (law[:, None] * flat), law, values, flat)
        spread, axes = np.linalg.eigh(solution.C)
        moved = axes[:, spread > RANK_TOLERANCE * spread[-1]]
        rates = np.linalg.eigvals(-moved.T @ field.jacobian @ moved).real
        return Root(
            solution, chain, weights, field.judged, field.jacobian, float(rates.min(initial=np.inf))
        )
