"""TDC, with traces."""

from dataclasses import dataclass

import numpy as np
from jax import Array

from jaxgtd.algorithms.base import State
from jaxgtd.algorithms.traces import empty_trace, extended
from jaxgtd.algorithms.two_vectors import Matrices, TwoVectors, td_matrices
from jaxgtd.kernels.gradient_td import Pair, tdc_increments
from jaxgtd.kernels.transition import Scalar, Transition
from jaxgtd.values import number, settle


def corrected_rows(transition: Transition) -> Matrices:
    """Return the rows for θ, which follows b̂ − Âθ − ργ φ' φᵀh."""
    a, b, _ = td_matrices(transition)
    features, _, discount, next_features, ratio = map(np.asarray, transition)
    return np.hstack([a, ratio * discount * np.outer(next_features, features)]), b


@dataclass(frozen=True, kw_only=True)
class TDC(TwoVectors):
    """TD with a gradient correction; with traces, GTD(λ) (Sutton et al., 2009; Maei, 2011)."""

    trace_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, trace_decay=number("trace_decay", self.trace_decay, least=0, most=1))

    def _start(self, weights: Array) -> State:
        return super()._start(weights)._replace(memory=empty_trace(weights))

    def _remember(self, state: State, transition: Transition) -> State:
        return state._replace(memory=extended(state.memory, transition, self.trace_decay))

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: Scalar
    ) -> Pair:
        vectors, trace = (state.weights, state.auxiliary), state.memory.vector
        return tdc_increments(*vectors, transition, alpha, beta, trace, self.trace_decay)

    def sample_matrices(self, transition: Transition) -> Matrices:
        """Return (Â, b̂) such that z = (θ, h) moves by α (b̂ − Âz) when λ = 0."""
        return self._stacked(transition, *corrected_rows(transition))
