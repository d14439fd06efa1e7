"""The linear equations Aθ = b of a policy's value, and the errors measured against them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxgtd.problems.arrays import Floats
from jaxgtd.problems.saddle import Ball
from jaxgtd.theory.quadratics import Concave

# A singular value this far below the largest counts as 0.
RANK_TOLERANCE = 1e-12


def squared_norms(rows: Floats) -> Floats:
    return np.einsum("...i,...i->...", rows, rows)


def _root(matrix: Floats, power: float) -> Floats:
    """Return R with ‖xR‖² = xᵀ matrix^(2·power) x, on the range of a symmetric matrix."""
    values, vectors = np.linalg.eigh(matrix)
    kept = values > RANK_TOLERANCE * values[-1]
    return vectors[:, kept] * values[kept] ** power


@dataclass(frozen=True, eq=False)
class Solution:
    """The exact answer that a learner is measured against, in float64.

    `stationary`, `values` and `features` have a row for each state, or in control for each
    state-action pair. Where A is singular, `fixed_point` is the solution of least norm.
    """

    A: Floats
    b: Floats
    C: Floats
    stationary: Floats
    values: Floats  # NaN where an undiscounted episode may never end
    features: Floats

    @cached_property
    def _decomposed(self) -> tuple[Floats, Floats]:
        left, values, right = np.linalg.svd(self.A)
        rank = int((values > RANK_TOLERANCE * values[0]).sum())
        return right[:rank].T @ (left[:, :rank].T @ self.b / values[:rank]), right[rank:]

    @property
    def fixed_point(self) -> Floats:
        return self._decomposed[0]

    @property
    def free_directions(self) -> Floats:
        """Orthonormal rows that span A's null space."""
        return self._decomposed[1]

    def _offsets(self, weights: Floats) -> Floats:
        """Return each row less the nearest solution."""
        offsets, free = weights - self.fixed_point, self.free_directions
        return offsets - (offsets @ free.T) @ free if free.size else offsets

    def _residuals(self, weights: Floats) -> Floats:
        return self.b - weights @ self.A.T

    @cached_property
    def _whitening(self) -> Floats:
        return _root(self.C, -0.5)

    @cached_property
    def _value_norm(self) -> Floats:
        return _root(self.features.T @ (self.stationary[:, None] * self.features), 0.5)

    @cached_property
    def _best_fit(self) -> tuple[Floats, float]:
        """The weights of least value error, and its square."""
        seen = self.stationary > 0
        scale = np.sqrt(self.stationary[seen])
        design, wanted = scale[:, None] * self.features[seen], scale * self.values[seen]
        weights = np.linalg.lstsq(design, wanted, rcond=RANK_TOLERANCE**0.5)[0]
        return weights, float(squared_norms(design @ weights - wanted))

    def squared_error(self, weights: Floats) -> Floats:
        return squared_norms(self._offsets(weights))

    def neu(self, weights: Floats) -> Floats:
        return squared_norms(self._residuals(weights))

    def mspbe(self, weights: Floats) -> Floats:
        return squared_norms(self._residuals(weights) @ self._whitening)

    def rmspbe(self, weights: Floats) -> Floats:
        return np.sqrt(self.mspbe(weights))

    def estimation_error(self, weights: Floats) -> Floats:
        return np.sqrt(squared_norms(self._offsets(weights) @ self._value_norm))

    def value_error(self, weights: Floats) -> Floats:
        best, floor = self._best_fit
        return np.sqrt(squared_norms((weights - best) @ self._value_norm) + floor)


@dataclass(frozen=True, eq=False)
class Game:
    """L(x, y) = ⟨b − Ax, y⟩ − ½ yᵀMy, which a learner's two weight vectors play."""

    solution: Solution
    M: Floats
    radius: float | None

    @cached_property
    def _concave(self) -> Concave:
        return Concave(self.M)

    @cached_property
    def _inverse(self) -> Floats:
        return np.linalg.pinv(self.M, rcond=RANK_TOLERANCE, hermitian=True)

    def gap(self, x: Floats, y: Floats) -> Floats:
        """Return the best L(x, ·) less the least L(·, y), both over the ball."""
        assert self.radius is not None
        highest = self._concave.maximum(self.solution._residuals(x), Ball(self.radius))
        lowest = y @ self.solution.b - np.einsum("ij,ij->i", y @ self.M, y) / 2
        lowest -= self.radius * np.sqrt(squared_norms(y @ self.solution.A))
        return np.maximum(highest - lowest, 0)

    def tracking_error(self, x: Floats, y: Floats) -> Floats:
        """Return ‖y − M⁺(b − Ax)‖²."""
        return squared_norms(y - self.solution._residuals(x) @ self._inverse)
