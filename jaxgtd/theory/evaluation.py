"""The exact answers of policy evaluation on a finite problem."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxgtd.errors import Unavailable
from jaxgtd.problems.arrays import Floats
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.theory.chains import Chain
from jaxgtd.theory.linear import resolve
from jaxgtd.theory.solution import Solution


def discounted_moves(problem: FiniteProblem, policy: Floats) -> tuple[sparse.csr_array, Floats]:
    """Return γP, with nothing on terminal edges, and each state's mean reward under `policy`."""
    edges, chances = problem.edges, problem.edge_chances(policy)
    entries = chances * problem.edge_discounts, (edges.state, edges.next_state)
    moves = sparse.csr_array(entries, shape=(problem.states,) * 2)
    moves.eliminate_zeros()
    return moves, np.bincount(edges.state, chances * edges.reward, problem.states)


def _leading_to(moves: sparse.csr_array, marked: np.ndarray) -> np.ndarray:
    if not marked.any():
        return marked
    return np.isfinite(csgraph.dijkstra(moves.T, indices=np.flatnonzero(marked), min_only=True))


def _summable(problem: FiniteProblem, policy: Floats, moves: sparse.csr_array) -> np.ndarray:
    """Return the states from which the discounted sum of rewards is sure to converge."""
    if problem.discount < 1:
        return np.arange(problem.states)
    ending = np.diff(moves.indptr) == 0
    ending[problem.edges.state[problem.edges.terminal & (problem.edge_chances(policy) > 0)]] = True
    return np.flatnonzero(~_leading_to(moves, ~_leading_to(moves, ending)))


def state_values(problem: FiniteProblem, policy: Floats) -> Floats:
    """Return the policy's true values; NaN where an undiscounted episode may never end."""
    moves, rewards = discounted_moves(problem, policy)
    kept = _summable(problem, policy, moves)
    values = np.full(problem.states, np.nan)
    values[kept] = resolve(moves[kept][:, kept], rewards[kept])
    return values


def solve_evaluation(chain: Chain, trace_decay: float = 0.0, emphatic: bool = False) -> Solution:
    """Return A = ΦᵀD (I − λγP)⁻¹ (I − γP) Φ, b = ΦᵀD (I − λγP)⁻¹ r and C = ΦᵀDΦ.

    P and r are the target's. D holds the behaviour's stationary law d, or with emphasis
    λd + (1 − λ)(I − γPᵀ)⁻¹d.
    """
    problem, states = chain.problem, chain.recurrent
    values = state_values(problem, problem.target)
    if (emphatic or trace_decay == 1) and np.isnan(values[states]).any():
        raise Unavailable(
            "with discount 1 the target's episodes may never end, so traces grow for ever."
        )
    moves, rewards = discounted_moves(problem, problem.target)
    moves, features, weight = (
        moves[states][:, states],
        problem.features[states],
        chain.stationary[states],
    )
    if emphatic:
        weight = trace_decay * weight + (1 - trace_decay) * resolve(moves.T, weight)
    weighted = weight[:, None] * features
    traces = resolve(trace_decay * moves.T, weighted) if trace_decay else weighted
    return Solution(
        A=traces.T @ (features - moves @ features),
        b=traces.T @ rewards[states],
        C=weighted.T @ features,
        stationary=chain.stationary,
        values=values,
        features=problem.features,
    )
