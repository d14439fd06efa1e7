"""GTD."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jaxgtd.algorithms.base import PLAIN_STEPS, State, TDFamily
from jaxgtd.algorithms.protocols import Theory
from jaxgtd.algorithms.two_vectors import TwoVectors
from jaxgtd.kernels.gradient_td import Pair, gtd_increments
from jaxgtd.kernels.transition import Scalar, Transition


@dataclass(frozen=True, kw_only=True)
class GTD(TwoVectors, TDFamily):
    """Descends the norm of the expected TD update (Sutton, Szepesvári and Maei, 2008)."""

    declared_theory = Theory("gtd", TwoVectors.descent_ascent_form)
    takes_sparse_features = PLAIN_STEPS
    seeks_saddle_point: ClassVar[bool] = True
    _shrinks_auxiliary: ClassVar[bool] = True

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: Scalar
    ) -> Pair:
        return gtd_increments(state.weights, state.auxiliary, transition, alpha, beta)

    def auxiliary_matrix(self, covariance: np.ndarray) -> np.ndarray:
        return np.eye(len(covariance))
