"""Constants m and ρ that bound the mixing of the states under a whole set of policies."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from jaxgtd.errors import Unavailable
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.theory.chains.chain import Chain
from jaxgtd.typing import Floats

MOST_STATES = 1000
# Comparing every two rows costs rows² × states. Past this, only what all rows share is counted.
_PAIRWISE_WORK = 3e7
_DOUBLINGS = 12
# A larger ρ is always valid, and the bounds divide by it.
LEAST_RHO = 0.01
# A smaller overlap could be rounding.
_LEAST_OVERLAP = 1e-9


class Ergodicity(NamedTuple):
    """From any state, t steps lead to within m ρᵗ of stationary in total variation."""

    m: float
    rho: float

    @property
    def sensitivity(self) -> float:
        """2 + ⌈log_ρ(1/m)⌉ + 1/(1 − ρ): how far a change of policy can move the samples."""
        return 2 + self.time(1.0) + 1 / (1 - self.rho)

    def time(self, tolerance: float) -> int:
        """Return the least t ≥ 0 with m ρᵗ ≤ `tolerance`."""
        return max(0, math.ceil(math.log(tolerance / self.m) / math.log(self.rho) - 1e-9))


def _overlap(rows: Floats) -> float:
    """Return a lower bound on the mass that any two rows have in common."""
    if rows.size * len(rows) > _PAIRWISE_WORK:
        return float(rows.min(axis=0).sum())
    mass = rows.sum(axis=1)
    return float((mass[:, None] + mass - cdist(rows, rows, "cityblock")).min() / 2)


def _overlaps(moves: Floats, floor: Floats) -> Iterator[tuple[int, float]]:
    """Yield k, and the least overlap of two states' k-step distributions under any policy."""
    yield 1, _overlap(moves.reshape(-1, len(moves)))
    # Every policy's matrix is at least this one, entry by entry, and so are its powers.
    least = np.einsum("sa,san->sn", floor, moves)
    for doubling in range(_DOUBLINGS):
        yield 2**doubling, _overlap(least)
        least = least @ least


def uniform_ergodicity(problem: FiniteProblem, floor: Floats) -> Ergodicity:
    """Return m and ρ for every policy whose [S, A] probabilities are at least `floor`.

    If any two distributions k steps on overlap by 1 − δ, the distance is at most δ^⌊t/k⌋
    (Dobrushin, 1956). Of k = 1, 2, 4, ..., the one of least `sensitivity` is taken.
    """
    uniform = Chain(problem, problem.uniform_policy)
    states = uniform.reachable
    if states.size > MOST_STATES or states.size**2 * problem.actions > 2e7:
        raise Unavailable(f"m and ρ are computed for at most {MOST_STATES:,} states.")
    certain = (np.broadcast_to(row, floor.shape) for row in np.eye(problem.actions))
    moves = np.stack([Chain(problem, policy).matrix(states) for policy in certain], axis=1)
    # An action that is not allowed has no moves, so the uniform policy's stand in for them.
    moves = np.where(problem.allowed[states, :, None], moves, uniform.matrix(states)[:, None])
    best: Ergodicity | None = None
    for lag, overlap in _overlaps(moves, floor[states]):
        if overlap > _LEAST_OVERLAP:
            rho = max(max(1 - overlap, 0) ** (1 / lag), LEAST_RHO)
            found = Ergodicity(rho ** (1 - lag), rho)
            if best is None or found.sensitivity < best.sensitivity - 1e-9:
                best = found
        if best is not None and best.sensitivity <= 2 * lag + 2:
            break  # a longer lag k adds k − 1 by its m alone
    if best is None:
        raise Unavailable("no m and ρ were found that hold for every policy in the ball.")
    return best
