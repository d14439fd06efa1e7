"""TDRC."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jaxgtd.algorithms.base import PLAIN_STEPS, State, TDFamily
from jaxgtd.algorithms.protocols import Theory
from jaxgtd.algorithms.two_vectors import TwoVectors
from jaxgtd.kernels.gradient_td import Pair, tdrc_increments
from jaxgtd.kernels.transition import Scalar, Transition
from jaxgtd.values import number, set_fields


@dataclass(frozen=True, kw_only=True)
class TDRC(TwoVectors, TDFamily):
    """TDC with its second vector shrunk towards 0 (Ghiassian et al., 2020)."""

    regularisation: float = 1.0

    declared_theory = Theory(linear_form=TwoVectors.corrected_form)
    takes_sparse_features = PLAIN_STEPS
    _shrinks_auxiliary: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, regularisation=number("regularisation", self.regularisation, least=0))

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: Scalar
    ) -> Pair:
        vectors = state.weights, state.auxiliary
        return tdrc_increments(*vectors, transition, alpha, beta, self.regularisation)

    def auxiliary_matrix(self, covariance: np.ndarray) -> np.ndarray:
        return covariance + self.regularisation * np.eye(len(covariance))
