"""GTD."""

from dataclasses import dataclass

import numpy as np

from jaxgtd.algorithms.base import State
from jaxgtd.algorithms.two_vectors import DescentAscent
from jaxgtd.kernels.gradient_td import Pair, gtd_increments
from jaxgtd.kernels.transition import Scalar, Transition


@dataclass(frozen=True, kw_only=True)
class GTD(DescentAscent):
    """Descends the norm of the expected TD update (Sutton, Szepesvári and Maei, 2008)."""

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: Scalar
    ) -> Pair:
        return gtd_increments(state.weights, state.auxiliary, transition, alpha, beta)

    def auxiliary_matrix(self, covariance: np.ndarray) -> np.ndarray:
        return np.eye(len(covariance))
