"""One sample of experience, and the error that every learner starts from."""

from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array

Scalar = Array | float


class Transition(NamedTuple):
    """A step from features φ to φ'.

    `discount` is 0 where the episode terminates; a time limit leaves it as it is. `ratio` is the
    target policy's probability of the action over the behaviour policy's.
    """

    features: Array
    reward: Scalar
    discount: Scalar
    next_features: Array
    ratio: Scalar = 1.0


def dot(left: Array, right: Array) -> Array:
    """Return the inner product over the last axis, in full precision on every device."""
    # A matrix product would run at reduced precision on a GPU, and would not fuse.
    return jnp.sum(left * right, axis=-1)


def td_error(weights: Array, transition: Transition) -> Array:
    """Return the one-step error δ = r + γ φ'ᵀθ − φᵀθ."""
    chex.assert_rank(weights, 1)
    chex.assert_equal_shape([weights, transition.features, transition.next_features])
    chex.assert_rank([transition.reward, transition.discount, transition.ratio], 0)
    slope = transition.discount * transition.next_features - transition.features
    return transition.reward + dot(slope, weights)
