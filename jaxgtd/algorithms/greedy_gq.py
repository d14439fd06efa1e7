"""Greedy-GQ."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from jax import Array

from jaxgtd.algorithms.base import PLAIN_STEPS, State
from jaxgtd.algorithms.control import BEHAVIOUR, IncrementalControl
from jaxgtd.algorithms.two_vectors import TwoVectors
from jaxgtd.kernels.gradient_td import Pair, tdc_increments
from jaxgtd.kernels.transition import Scalar, Transition


@dataclass(frozen=True, kw_only=True)
class GreedyGQ(TwoVectors, IncrementalControl):
    """Q-learning with TDC's gradient correction (Maei et al., 2010)."""

    policy: str | Callable[[Array], Array] = BEHAVIOUR

    bootstrap: ClassVar[str] = "greedy"
    takes_sparse_features = PLAIN_STEPS

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: Scalar
    ) -> Pair:
        return tdc_increments(state.weights, state.auxiliary, transition, alpha, beta)
