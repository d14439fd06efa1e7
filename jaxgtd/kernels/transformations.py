"""Projection and averaging as links of an optax chain. Put them last, projection first."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxgtd.kernels.averaging import Average, average_add, average_fold, average_init, average_value
from jaxgtd.kernels.projection import project_l2
from jaxgtd.kernels.transition import Scalar
from jaxgtd.typing import PyTree


class AveragingState(NamedTuple):
    updates: Array
    sums: Average
    average: PyTree


def _needed(params: PyTree, name: str) -> PyTree:
    if params is None:
        raise ValueError(f"{name} needs the parameters: call update(updates, state, params).")
    return params


def projection_transform(radius: Scalar) -> optax.GradientTransformation:
    """Return a link that shortens an update so that the parameters stay within `radius`."""

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        moved = optax.apply_updates(_needed(params, "projection_transform"), updates)
        # Adding the correction leaves an update inside the ball exactly as it was.
        correction = jax.tree.map(jnp.subtract, project_l2(moved, radius), moved)
        return jax.tree.map(jnp.add, updates, correction), state

    return optax.GradientTransformation(lambda _: optax.EmptyState(), update)


def averaging_transform(weight: optax.Schedule | None = None) -> optax.GradientTransformation:
    """Return a link that averages the points at which updates were evaluated.

    `weight` maps the count of updates to a weight: pass the step-size schedule for the average of
    Wang et al. (2017). Read the result with `optax.tree.get(state, "average")`.
    """

    def init(params: PyTree) -> AveragingState:
        return AveragingState(jnp.zeros((), jnp.int32), average_init(params), params)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None
    ) -> tuple[PyTree, AveragingState]:
        dtype = state.sums.recent[1].dtype
        share = jnp.asarray(1 if weight is None else weight(state.updates), dtype)
        sums = average_fold(average_add(state.sums, _needed(params, "averaging_transform"), share))
        return updates, AveragingState(state.updates + 1, sums, average_value(sums, params))

    return optax.GradientTransformation(init, update)
