"""TD(λ)."""

from dataclasses import dataclass

from jax import Array

from jaxgtd.algorithms.base import Incremental, State
from jaxgtd.algorithms.traces import empty_trace, extended
from jaxgtd.algorithms.two_vectors import Matrices, td_matrices
from jaxgtd.kernels.td import td_increment
from jaxgtd.kernels.transition import Scalar, Transition
from jaxgtd.values import number, settle


@dataclass(frozen=True, kw_only=True)
class TD(Incremental):
    """Semi-gradient TD(λ) with importance ratios; λ is `trace_decay` (Sutton, 1988)."""

    trace_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, trace_decay=number("trace_decay", self.trace_decay, least=0, most=1))

    def _start(self, weights: Array) -> State:
        return State(weights, memory=empty_trace(weights))

    def _remember(self, state: State, transition: Transition) -> State:
        return state._replace(memory=extended(state.memory, transition, self.trace_decay))

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: None
    ) -> tuple[Array, None]:
        return td_increment(state.weights, transition, alpha, state.memory.vector), None

    def sample_matrices(self, transition: Transition) -> Matrices:
        """Return (Â, b̂) such that θ moves by α (b̂ − Âθ) when λ = 0."""
        return td_matrices(transition)[:2]
