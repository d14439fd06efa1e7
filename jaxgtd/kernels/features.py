"""Feature maps of a point in the unit cube, scaled to norm at most 1."""

import itertools

import chex
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgtd.kernels.transition import Scalar, dot


def _grid(values: np.ndarray, like: Array) -> Array:
    return jnp.asarray(list(itertools.product(values, repeat=like.shape[0])), like.dtype)


def fourier_features(point: Array, order: int) -> Array:
    """Return cos(π cᵀx)/√n for the n integer vectors c up to `order` (Konidaris et al., 2011)."""
    chex.assert_rank(point, 1)
    waves = _grid(np.pi * np.arange(order + 1), point)
    return jnp.cos(dot(waves, point[None])) * waves.shape[0] ** -0.5


def radial_features(point: Array, per_side: int, width: Scalar) -> Array:
    """Return Gaussian bumps of deviation `width` on an even grid, scaled to norm 1."""
    chex.assert_rank(point, 1)
    offsets = _grid(np.linspace(0, 1, per_side), point) - point[None]
    exponents = dot(offsets, offsets) / (-2 * width * width)
    bumps = jnp.exp(exponents - jnp.max(exponents))
    return bumps / jnp.sqrt(dot(bumps, bumps))


def action_blocks(features: Array, actions: int) -> Array:
    """Return [action, actions × d] features, with a state's `features` in each action's block."""
    chex.assert_rank(features, 1)
    size = features.shape[0]
    rows = [jnp.pad(features, (a * size, (actions - 1 - a) * size)) for a in range(actions)]
    return jnp.stack(rows)
