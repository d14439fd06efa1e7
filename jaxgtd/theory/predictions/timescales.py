"""Learners with fast variables, such as momentum or a second vector that takes larger steps.

On the slow timescale the fast variables sit at their equilibrium. So the slow ones follow a linear
recursion of their own, whose noise includes the fast ones' (Konda and Tsitsiklis, 2004).
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxgtd.errors import Unavailable
from jaxgtd.typing import Floats


class Split(NamedTuple):
    """z = right · x + fast part, where x = left · z are the slow coordinates."""

    right: Floats
    left: Floats
    fast_inverse: Floats  # of the fast matrix, on the fast part alone

    @property
    def onto_fast(self) -> Floats:
        """The projection that keeps the fast part of z."""
        return np.eye(len(self.right)) - self.right @ self.left

    def matrix(self, slow: Floats) -> Floats:
        return self.left @ slow @ self.right

    def fast_noise_map(self, slow: Floats) -> Floats:
        """Return the map from noise in the fast update to noise in the slow coordinates."""
        return -self.left @ slow @ self.fast_inverse


def split(fast: Floats, weights: int) -> Split:
    """Split z, given the fast update's matrix. The first `weights` coordinates stay the first."""
    tolerance = 1e-10
    right, left = linalg.null_space(fast, tolerance), linalg.null_space(fast.T, tolerance).T
    if np.linalg.matrix_rank(right[:weights], tolerance) < weights:
        raise Unavailable("the weights move by more than the step size's order.")
    others = linalg.null_space(right[:weights], tolerance)
    right = right @ np.hstack([np.linalg.pinv(right[:weights]), others])
    if np.linalg.cond(left @ right) > 1 / tolerance:
        raise Unavailable("the state has parts that never settle.")
    left = np.linalg.solve(left @ right, left)
    slow_part = right @ left
    rates = np.linalg.eigvals(fast + slow_part)
    if rates.real.min() <= 0:
        raise Unavailable("the fast part of the state does not settle.")
    return Split(right, left, np.linalg.inv(fast + slow_part) - slow_part)
