"""GTD2."""

from dataclasses import dataclass

from jaxgtd.algorithms.base import State
from jaxgtd.algorithms.two_vectors import DescentAscent
from jaxgtd.kernels.gradient_td import Pair, gtd2_increments
from jaxgtd.kernels.transition import Scalar, Transition


@dataclass(frozen=True, kw_only=True)
class GTD2(DescentAscent):
    """Descends the mean squared projected Bellman error (Sutton et al., 2009)."""

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: Scalar
    ) -> Pair:
        return gtd2_increments(state.weights, state.auxiliary, transition, alpha, beta)
