"""TD(λ)."""

from dataclasses import dataclass

from jax import Array

from jaxgtd.algorithms.base import PLAIN_STEPS, Incremental, State, TDFamily
from jaxgtd.algorithms.protocols import Theory
from jaxgtd.algorithms.traces import empty_trace, extended, vector_of
from jaxgtd.kernels.td import td_increment
from jaxgtd.kernels.transition import Scalar, Transition
from jaxgtd.values import number, set_fields


@dataclass(frozen=True, kw_only=True)
class TD(Incremental, TDFamily):
    """Semi-gradient TD(λ) with importance ratios; λ is `trace_decay` (Sutton, 1988)."""

    trace_decay: float = 0.0

    declared_theory = Theory(linear_form=lambda _, moments: (moments.a, moments.b))
    takes_sparse_features = PLAIN_STEPS

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, trace_decay=number("trace_decay", self.trace_decay, least=0, most=1))

    def _start(self, weights: Array) -> State:
        return State(weights, memory=empty_trace(weights))

    def _remember(self, state: State, transition: Transition) -> State:
        return state._replace(memory=extended(state.memory, transition, self.trace_decay))

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: Scalar
    ) -> tuple[Array, None]:
        return td_increment(state.weights, transition, alpha, vector_of(state.memory)), None
