"""TDC, with traces."""

from dataclasses import dataclass

from jax import Array

from jaxgtd.algorithms.base import PLAIN_STEPS, State, TDFamily
from jaxgtd.algorithms.protocols import Theory
from jaxgtd.algorithms.traces import empty_trace, extended, vector_of
from jaxgtd.algorithms.two_vectors import TwoVectors
from jaxgtd.kernels.gradient_td import Pair, tdc_increments
from jaxgtd.kernels.transition import Scalar, Transition
from jaxgtd.values import number, set_fields


@dataclass(frozen=True, kw_only=True)
class TDC(TwoVectors, TDFamily):
    """TD with a gradient correction; with traces, GTD(λ) (Sutton et al., 2009; Maei, 2011)."""

    trace_decay: float = 0.0

    declared_theory = Theory(linear_form=TwoVectors.corrected_form)
    takes_sparse_features = PLAIN_STEPS

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, trace_decay=number("trace_decay", self.trace_decay, least=0, most=1))

    def _start(self, weights: Array) -> State:
        return super()._start(weights)._replace(memory=empty_trace(weights))

    def _remember(self, state: State, transition: Transition) -> State:
        return state._replace(memory=extended(state.memory, transition, self.trace_decay))

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: Scalar
    ) -> Pair:
        vectors, trace = (state.weights, state.auxiliary), vector_of(state.memory)
        return tdc_increments(*vectors, transition, alpha, beta, trace, self.trace_decay)
