"""SARSA and fitted SARSA."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgtd.algorithms.base import State
from jaxgtd.algorithms.control import IncrementalControl
from jaxgtd.algorithms.protocols import Theory
from jaxgtd.errors import InputError
from jaxgtd.kernels.draws import take_row
from jaxgtd.kernels.transition import Scalar, Transition
from jaxgtd.values import count, set_fields


class Acting(NamedTuple):
    weights: Array
    age: Array  # updates since they were refreshed
    stage: Array  # which of the periods is running


@dataclass(frozen=True, kw_only=True)
class SARSA(IncrementalControl):
    """On-policy control; the policy is refreshed every `period` updates (Zou, Xu and Liang, 2019).

    A list of periods is followed in order, and its last one repeats.
    """

    period: int | tuple[int, ...] = 1

    declared_theory = Theory("sarsa")

    @property
    def takes_sparse_features(self) -> bool:
        """A longer period copies all the weights at each refresh."""
        return self.period == 1 and self.optimizer is None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.period, list | tuple):
            set_fields(self, period=count("period", self.period))
        elif not self.period:
            raise InputError("period is an empty list. Give at least one.")
        else:
            set_fields(self, period=tuple(count("period", each) for each in self.period))

    def _start(self, weights: Array) -> State:
        zero = jnp.zeros((), jnp.int32)
        return State(weights, memory=None if self.period == 1 else Acting(weights, zero, zero))

    def _acting_weights(self, state: State) -> Array:
        return state.weights if state.memory is None else state.memory.weights

    def update(self, state: State, transition: Transition, step_size: Scalar) -> State:
        state = super().update(state, transition, step_size)
        if state.memory is None:
            return state
        weights, age, stage = state.memory
        periods = jnp.atleast_1d(jnp.asarray(self.period, jnp.int32))
        due = age + 1 >= take_row(periods, stage)
        acting = Acting(
            jnp.where(due, state.weights, weights),
            jnp.where(due, 0, age + 1),
            jnp.where(due, jnp.minimum(stage + 1, periods.size - 1), stage),
        )
        return state._replace(memory=acting)
