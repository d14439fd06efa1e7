"""Emphatic TD(λ)."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxgtd.algorithms.base import Incremental, State
from jaxgtd.algorithms.traces import empty_trace, extended
from jaxgtd.kernels.td import emphasis, td_increment
from jaxgtd.kernels.transition import Scalar, Transition
from jaxgtd.values import number, settle


@dataclass(frozen=True, kw_only=True)
class EmphaticTD(Incremental):
    """TD(λ) reweighted to be stable off policy (Sutton, Mahmood and White, 2016)."""

    trace_decay: float = 0.0

    emphatic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, trace_decay=number("trace_decay", self.trace_decay, least=0, most=1))

    def _start(self, weights: Array) -> State:
        zero = jnp.zeros((), weights.dtype)
        return State(weights, memory=(empty_trace(weights), zero, zero))

    def _remember(self, state: State, transition: Transition) -> State:
        trace, follow_on, ratio = state.memory
        follow_on, weight = emphasis(follow_on, ratio * trace.discount, self.trace_decay)
        trace = extended(trace, transition, self.trace_decay, weight)
        return state._replace(memory=(trace, follow_on, jnp.asarray(transition.ratio, ratio.dtype)))

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: None
    ) -> tuple[Array, None]:
        return td_increment(state.weights, transition, alpha, state.memory[0].vector), None
