"""GTD2."""

from dataclasses import dataclass
from typing import ClassVar

from jaxgtd.algorithms.base import PLAIN_STEPS, State, TDFamily
from jaxgtd.algorithms.protocols import Theory
from jaxgtd.algorithms.two_vectors import TwoVectors
from jaxgtd.kernels.gradient_td import Pair, gtd2_increments
from jaxgtd.kernels.transition import Scalar, Transition


@dataclass(frozen=True, kw_only=True)
class GTD2(TwoVectors, TDFamily):
    """Descends the mean squared projected Bellman error (Sutton et al., 2009)."""

    declared_theory = Theory("gtd2", TwoVectors.descent_ascent_form)
    takes_sparse_features = PLAIN_STEPS
    seeks_saddle_point: ClassVar[bool] = True

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: Scalar
    ) -> Pair:
        return gtd2_increments(state.weights, state.auxiliary, transition, alpha, beta)
