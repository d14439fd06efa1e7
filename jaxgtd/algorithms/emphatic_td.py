"""Emphatic TD(λ)."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp

from jaxgtd.algorithms.base import PLAIN_STEPS, Incremental, State
from jaxgtd.algorithms.traces import Trace, empty_trace, extended
from jaxgtd.kernels.td import emphasis, td_increment
from jaxgtd.kernels.transition import Scalar, Transition, Vector
from jaxgtd.values import number, set_fields


@dataclass(frozen=True, kw_only=True)
class EmphaticTD(Incremental):
    """TD(λ) reweighted to be stable off policy (Sutton, Mahmood and White, 2016)."""

    trace_decay: float = 0.0

    takes_sparse_features = PLAIN_STEPS
    emphatic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        set_fields(self, trace_decay=number("trace_decay", self.trace_decay, least=0, most=1))

    def _start(self, weights: Vector) -> State:
        zero = jnp.zeros((), weights.dtype)
        return State(weights, memory=(empty_trace(weights) or Trace(None, zero), zero, zero))

    def _remember(self, state: State, transition: Transition) -> State:
        trace, follow_on, ratio = state.memory
        follow_on, weight = emphasis(follow_on, ratio * trace.discount, self.trace_decay)
        if trace.vector is None:
            trace = Trace(None, jnp.asarray(transition.discount, ratio.dtype))
        else:
            trace = extended(trace, transition, self.trace_decay, weight)
        return state._replace(memory=(trace, follow_on, jnp.asarray(transition.ratio, ratio.dtype)))

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: Scalar
    ) -> tuple[Vector, None]:
        trace, follow_on, _ = state.memory
        if trace.vector is None:  # with λ = 0 the emphasis is the follow-on itself
            return td_increment(state.weights, transition, alpha * follow_on), None
        return td_increment(state.weights, transition, alpha, trace.vector), None
