"""The stationary distribution of an irreducible chain of any size, checked before it is trusted."""

import numpy as np
from scipy import sparse

from jaxgtd.errors import Unavailable
from jaxgtd.theory.chains.resolvents import DENSE_STATES, resolve
from jaxgtd.typing import Floats

# Removing a state joins each move into it with each move out. It is cheap up to this many pairs.
_CHEAP_PAIRS = 16
_MOST_ENTRIES = 30_000_000
_TRUSTED_ERROR = 1e-8


def gth(matrix: Floats) -> Floats:
    """Return a dense chain's stationary distribution (Grassmann, Taksar and Heyman, 1985)."""
    # GTH elimination never subtracts, so it stays accurate on nearly reducible chains.
    work = matrix.copy()
    size = len(work)
    for last in range(size - 1, 0, -1):
        # The earlier eliminations reach a row and a column only when their turn comes.
        done = slice(last + 1, size)
        work[last, :last] += work[last, done] @ work[done, :last]
        work[:last, last] += work[:last, done] @ work[done, last]
        work[:last, last] /= work[last, :last].sum()
    distribution = np.ones(size)
    for state in range(1, size):
        distribution[state] = distribution[:state] @ work[:state, state]
        # A strong drift would otherwise overflow.
        distribution[: state + 1] /= distribution[: state + 1].sum()
    return distribution


def _by_elimination(moves: sparse.csr_array, most_pairs: float) -> Floats | None:
    """Remove states as GTH does, many that are not neighbours at a time. None if that fills in."""
    rounds, random = [], np.random.RandomState(0)
    while (size := moves.shape[0]) > DENSE_STATES:
        moves = sparse.csr_array(sparse.triu(moves, 1) + sparse.tril(moves, -1))  # no self-loops
        sources, targets = moves.nonzero()
        pairs = np.bincount(sources, minlength=size) * np.bincount(targets, minlength=size)
        cost = pairs * (1 + random.random_sample(size))
        removed = (pairs > 0) & (pairs <= most_pairs)
        removed[np.where(cost[sources] > cost[targets], sources, targets)] = False
        if removed.sum() < size / 400 or moves.nnz + pairs[removed].sum() > _MOST_ENTRIES:
            break
        leaving, kept = moves[removed][:, ~removed], moves[~removed]
        entering = kept[:, removed] @ sparse.diags_array(1 / leaving.sum(axis=1))
        moves = sparse.csr_array(kept[:, ~removed] + entering @ leaving)
        rounds.append((removed, entering))
    if size > (DENSE_STATES if most_pairs < np.inf else 3 * DENSE_STATES):
        return None
    distribution = gth(moves.toarray())
    for removed, entering in reversed(rounds):
        longer = np.empty(removed.size)
        longer[~removed], longer[removed] = distribution, distribution @ entering
        distribution = longer / longer.sum()
    return distribution if np.isfinite(distribution).all() else None


def _by_visits(moves: sparse.csr_array) -> Floats | None:
    """Solve for the visits between returns to one state. None unless its error is proven small."""
    guess = np.ones(moves.shape[0])
    for _ in range(100):
        guess += guess @ moves
    pivot = int(np.argmax(guess))  # a much visited state keeps the counts small
    others = np.delete(np.arange(guess.size), pivot)
    inner, first = moves[others][:, others], moves[[pivot]].toarray()[0, others]
    try:
        visits, times = resolve(inner.T, first), resolve(inner, np.ones(others.size))
    except Unavailable:
        return None
    # An error made at a state is counted once for each step that is left until the return.
    residual = np.abs(first + visits @ inner - visits) + 1e-16 * np.abs(visits)
    bounded = times.min() > 0 and times.max() < 1e14 and (times - inner @ times).min() > 0.5
    if not (bounded and 2 * residual @ times < _TRUSTED_ERROR * (1 + visits.sum())):
        return None
    return np.insert(np.maximum(visits, 0), pivot, 1.0)


def stationary_weights(moves: sparse.csr_array) -> Floats:
    """Return numbers in proportion to the stationary distribution."""
    with np.errstate(all="ignore"):
        weights = _by_elimination(moves, _CHEAP_PAIRS)
        if weights is None:
            weights = _by_visits(moves)
        if weights is None:
            weights = _by_elimination(moves, np.inf)
    if weights is None:
        raise Unavailable(
            "the chain is large and mixes so slowly that its stationary distribution cannot be "
            "trusted."
        )
    return weights
