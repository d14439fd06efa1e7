"""TDRC."""

from dataclasses import dataclass

import numpy as np

from jaxgtd.algorithms.base import State
from jaxgtd.algorithms.tdc import corrected_rows
from jaxgtd.algorithms.two_vectors import Matrices, TwoVectors
from jaxgtd.kernels.gradient_td import Pair, tdrc_increments
from jaxgtd.kernels.transition import Scalar, Transition
from jaxgtd.values import number, settle


@dataclass(frozen=True, kw_only=True)
class TDRC(TwoVectors):
    """TDC with its second vector shrunk towards 0 (Ghiassian et al., 2020)."""

    regularisation: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, regularisation=number("regularisation", self.regularisation, least=0))

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: Scalar
    ) -> Pair:
        vectors = state.weights, state.auxiliary
        return tdrc_increments(*vectors, transition, alpha, beta, self.regularisation)

    def auxiliary_matrix(self, covariance: np.ndarray) -> np.ndarray:
        return covariance + self.regularisation * np.eye(len(covariance))

    def sample_matrices(self, transition: Transition) -> Matrices:
        """Return (Â, b̂) such that z = (θ, h) moves by α (b̂ − Âz)."""
        return self._stacked(transition, *corrected_rows(transition))
