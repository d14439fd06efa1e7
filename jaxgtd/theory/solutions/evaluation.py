"""The exact answers of policy evaluation on a finite problem."""

import numpy as np
from scipy import sparse

from jaxgtd import limits
from jaxgtd.errors import Unavailable
from jaxgtd.problems.edges import reached
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.theory.chains.chain import Chain
from jaxgtd.theory.chains.resolvents import resolve
from jaxgtd.theory.solutions.solution import Solution
from jaxgtd.theory.solutions.tabular import TabularSolution
from jaxgtd.typing import Floats, Ints, Mask

_LONGEST_HORIZON = 1e13


def discounted_moves(problem: FiniteProblem, policy: Floats) -> tuple[sparse.csr_array, Floats]:
    """Return γP, with nothing on terminal edges, and each state's mean reward under `policy`."""
    edges, chances = problem.edges, problem.edge_chances(policy)
    entries = chances * problem.edge_discounts, (edges.state, edges.next_state)
    moves = sparse.csr_array(entries, shape=(problem.states,) * 2)
    moves.eliminate_zeros()
    return moves, np.bincount(edges.state, chances * edges.reward, problem.states)


def _leading_to(moves: sparse.csr_array, marked: Mask) -> Mask:
    sources, targets = moves.nonzero()
    return reached(targets, sources, marked)


def _summable(problem: FiniteProblem, policy: Floats, moves: sparse.csr_array) -> Ints:
    """Return the states from which the discounted sum of rewards is sure to converge."""
    if problem.discount < 1:
        return np.arange(problem.states)
    ending = (np.diff(moves.indptr) == 0) | (policy.sum(axis=1) < 0.5)
    ending[problem.edges.state[problem.edges.terminal & (problem.edge_chances(policy) > 0)]] = True
    return np.flatnonzero(~_leading_to(moves, ~_leading_to(moves, ending)))


def state_values(problem: FiniteProblem, policy: Floats, bonus: Floats | float = 0.0) -> Floats:
    """Return the policy's true values; NaN where an undiscounted episode may never end.

    `bonus` adds to each state's reward.
    """
    moves, rewards = discounted_moves(problem, policy)
    kept = _summable(problem, policy, moves)
    values, moves = np.full(problem.states, np.nan), moves[kept][:, kept]
    if problem.discount > 1 - 1 / _LONGEST_HORIZON and kept.size:
        # The expected length of an episode is the condition number of these equations.
        lengths = resolve(moves, np.ones(kept.size))
        if not 0 < lengths.min() <= lengths.max() < _LONGEST_HORIZON:
            raise Unavailable(
                f"the horizon is over {_LONGEST_HORIZON:.0e} steps, so rounding swamps the values."
            )
    values[kept] = resolve(moves, (rewards + bonus)[kept])
    return values


def solve_evaluation(chain: Chain, trace_decay: float = 0.0, emphatic: bool = False) -> Solution:
    """Return A = ΦᵀD (I − λγP)⁻¹ (I − γP) Φ, b = ΦᵀD (I − λγP)⁻¹ r and C = ΦᵀDΦ.

    P and r are the target's. D holds the behaviour's stationary distribution d, or with emphasis
    λd + (1 − λ)(I − γPᵀ)⁻¹d.
    """
    problem, states = chain.problem, chain.recurrent
    values = state_values(problem, problem.target)
    if (emphatic or trace_decay == 1) and np.isnan(values[states]).any():
        raise Unavailable(
            "with discount 1 the target's episodes may never end, so traces grow for ever."
        )
    moves, rewards = discounted_moves(problem, problem.target)
    one_step = not (emphatic or trace_decay)
    if problem.is_tabular(control=False) and one_step and not np.isnan(values).any():
        every = np.arange(problem.states)
        seen = np.isin(every, states)
        return TabularSolution(moves.copy, rewards, chain.stationary, values, seen, every)
    if problem.given_features is None and problem.states > limits.FEATURES:
        raise Unavailable(f"it needs a dense matrix, so at most {limits.FEATURES:,} features.")
    moves = moves[states][:, states]
    features, weight = problem.features[states], chain.stationary[states]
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
