"""What the built-in learners share: their state, the update rule and the projection."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgtd.errors import InputError
from jaxgtd.kernels import Transition, project_l2
from jaxgtd.kernels.parameters import Parameters
from jaxgtd.kernels.transition import Scalar
from jaxgtd.values import number, settle, shown


@runtime_checkable
class Learner(Protocol):
    """A frozen dataclass whose fields are its sweep keys. Its state is any pytree of arrays."""

    def init(self, weights: Array) -> Any:
        """Return the state at the initial weights."""

    def update(self, state: Any, transition: Transition, step_size: Scalar) -> Any:
        """Return the state after one sample, with the same structure, shapes and types."""

    def estimate(self, state: Any) -> Array:
        """Return the weights that the learner offers as its answer."""


class State(NamedTuple):
    weights: Array
    auxiliary: Any = None  # the second weight vector
    memory: Any = None  # traces, or the weights that act
    updates: Any = None  # an int32, kept only for a second schedule
    optimizer: Any = None


@dataclass(frozen=True, kw_only=True)
class Incremental(Parameters):
    """A learner that adds increments to its weights, and projects each vector on a ball."""

    radius: float | None = None
    optimizer: optax.GradientTransformation | None = None

    def __post_init__(self) -> None:
        unbounded = self.radius is None or (
            isinstance(self.radius, float) and self.radius == math.inf
        )
        settle(self, radius=None if unbounded else number("radius", self.radius, above=0))
        if self.optimizer is not None and not isinstance(
            self.optimizer, optax.GradientTransformation
        ):
            raise InputError(
                f"optimizer must be an optax transformation, not {shown(self.optimizer)}."
            )

    def _start(self, weights: Array) -> State:
        return State(weights)

    def _remember(self, state: State, transition: Transition) -> State:
        """Return the state with its memory brought up to this transition."""
        return state

    def _step_sizes(self, state: State, step_size: Scalar) -> tuple[Scalar, Any]:
        return step_size, None

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: Any
    ) -> tuple[Array, Any]:
        raise NotImplementedError

    def init(self, weights: Array) -> State:
        state = self._start(jnp.asarray(weights, jnp.result_type(weights, float)))
        if self.optimizer is None:
            return state
        return state._replace(optimizer=self.optimizer.init((state.weights, state.auxiliary)))

    def update(self, state: State, transition: Transition, step_size: Scalar) -> State:
        state = self._remember(state, transition)
        vectors, steps = (state.weights, state.auxiliary), self._step_sizes(state, step_size)
        if self.optimizer is None:
            increments = self._increments(state, transition, *steps)
        else:
            # optax descends, so it gets the negated direction; the step size multiplies its answer.
            gradients = jax.tree.map(jnp.negative, self._increments(state, transition, 1.0, 1.0))
            moves, optimizer = self.optimizer.update(gradients, state.optimizer, vectors)
            increments = jax.tree.map(jnp.multiply, moves, steps)
            state = state._replace(optimizer=optimizer)
        weights, auxiliary = jax.tree.map(self._moved, vectors, increments)
        updates = None if state.updates is None else state.updates + 1
        return state._replace(weights=weights, auxiliary=auxiliary, updates=updates)

    def _moved(self, vector: Array, increment: Array) -> Array:
        moved = vector + increment.astype(vector.dtype)
        return moved if self.radius is None else project_l2(moved, self.radius)

    def estimate(self, state: State) -> Array:
        return state.weights
