"""Exact answers where each state, or each state-action pair, has a weight of its own.

The fixed point is then the table of true values, so nothing here needs a dense d × d matrix.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from jaxgtd import limits
from jaxgtd.errors import Unavailable
from jaxgtd.theory.solutions.solution import NO_FIXED_POINT, Solution, squared_norms
from jaxgtd.typing import Floats, Ints, Mask


def _dense_if_small(matrix: Any) -> Any:
    return matrix.toarray() if matrix.shape[0] <= limits.FEATURES else matrix


class TabularSolution(Solution):
    """A `Solution` of one-hot features. Past 4,096 of them, its matrices are SciPy sparse.

    Args:
        ahead: Makes γP, the discounted moves among the states, or the pairs.
        rewards: The mean reward of each state, or pair.
        stationary: The long-run probability of each.
        values: The true value of each.
        seen: Whether a run goes on visiting each. The others' weights are free.
        order: The state, or pair, of each weight.
    """

    def __init__(
        self,
        ahead: Callable[[], sparse.sparray],
        rewards: Floats,
        stationary: Floats,
        values: Floats,
        seen: Mask,
        order: Ints,
    ) -> None:
        vars(self).update(stationary=stationary, values=values, _make_ahead=ahead, _order=order)
        vars(self).update(distribution=stationary[order], rewards=rewards[order], seen=seen[order])

    _make_ahead: Callable[[], sparse.sparray]
    _order: Ints
    # These three are in the order of the weights.
    distribution: Floats
    rewards: Floats
    seen: Mask

    @cached_property
    def bellman(self) -> sparse.csr_array:
        """I − γP, over the weights."""
        ahead = sparse.csr_array(self._make_ahead())[self._order][:, self._order]
        return sparse.csr_array(sparse.eye_array(self._order.size) - ahead)

    @cached_property
    def A(self) -> Any:
        return _dense_if_small(sparse.diags_array(self.distribution) @ self.bellman)

    @cached_property
    def b(self) -> Floats:
        return self.distribution * self.rewards

    @cached_property
    def C(self) -> Any:
        return _dense_if_small(sparse.diags_array(self.distribution))

    @cached_property
    def features(self) -> Any:
        return _dense_if_small(sparse.eye_array(self._order.size, format="csc")[self._order].T)

    @cached_property
    def fixed_point(self) -> Floats:
        return np.where(self.seen, self.values[self._order], 0)

    @property
    def free_count(self) -> int:
        return int(np.count_nonzero(~self.seen))

    @cached_property
    def free_directions(self) -> Floats:
        if self.seen.size > limits.FEATURES:
            raise Unavailable(f"it needs a dense matrix, so at most {limits.FEATURES:,} features.")
        return np.eye(self.seen.size)[~self.seen]

    @property
    def doubt(self) -> str:
        return NO_FIXED_POINT if np.isnan(self.fixed_point).any() else ""

    def predictions(self, weights: Floats) -> Floats:
        return weights[np.argsort(self._order)]

    def feature_squares(self) -> Floats:
        return np.ones(self._order.size)

    def offsets(self, weights: Floats) -> Floats:
        offsets = weights - self.fixed_point
        offsets[..., ~self.seen] = 0
        return offsets

    def _bellman_errors(self, weights: Floats) -> Floats:
        return self.rewards - weights @ self.bellman.T

    def residuals(self, weights: Floats) -> Floats:
        return self.distribution * self._bellman_errors(weights)

    def mspbe(self, weights: Floats) -> Floats:
        return squared_norms(np.sqrt(self.distribution) * self._bellman_errors(weights))

    def estimation_error(self, weights: Floats) -> Floats:
        return np.sqrt(self.offsets(weights) ** 2 @ self.distribution)

    value_error = estimation_error
