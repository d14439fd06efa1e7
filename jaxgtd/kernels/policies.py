"""Policies: from one state's action values to the probabilities of its actions.

A Lipschitz constant C bounds |π_θ(a) − π_θ'(a)| by C ‖θ − θ'‖, where the action values are φ(a)ᵀθ.
The greedy policies jump, so they have none. None is known for mellowmax.

Each takes [A] `action_values` and returns [A] probabilities. A value of −inf marks an action that
is not allowed, and gets probability 0.
"""

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgtd.kernels.transition import Scalar

# Halvings of the bracket on ln β, then Newton steps. The count is fixed so that the step fuses.
_BISECTIONS, _NEWTON_STEPS = 10, 4
# Names a `stop_gradient` of a rounding error, whose true derivative is 0 even where actions tie.
ROUNDING = "jaxgtd_rounding"


def _shortfalls(action_values: Array) -> Array:
    """Return each value less the largest, so that no exponential overflows; 0 if not allowed."""
    chex.assert_rank(action_values, 1)
    values = jnp.asarray(action_values, jnp.result_type(action_values, float))
    largest = lax.stop_gradient(jnp.max(values))
    # A fused multiply-add can leave the largest value's own shortfall a rounding error from 0.
    shortfalls = jnp.where(_allowed(values), values - largest, 0)
    with jax.named_scope(ROUNDING):
        return shortfalls - lax.stop_gradient(jnp.where(values >= largest, shortfalls, 0))


def _allowed(action_values: Array) -> Array:
    return jnp.asarray(action_values) != -jnp.inf


def _explore(probabilities: Array, epsilon: Scalar, action_values: Array) -> Array:
    allowed = _allowed(action_values)
    share = epsilon / jnp.sum(allowed, dtype=probabilities.dtype)
    return (1 - epsilon) * probabilities + jnp.where(allowed, share, 0)


def greedy_policy(action_values: Array) -> Array:
    """Return equal probabilities on the actions of the largest value."""
    chex.assert_rank(action_values, 1)
    values = jnp.asarray(action_values, jnp.result_type(action_values, float))
    # A compiler may round two uses of the values differently, so that none equals their maximum.
    first = jnp.arange(values.size) == jnp.argmax(values)
    best = (first | (values >= jnp.max(values))).astype(values.dtype)
    return best / jnp.sum(best)


def epsilon_greedy_policy(action_values: Array, epsilon: Scalar) -> Array:
    """Return the greedy policy, mixed with a share ε of the uniform one."""
    return _explore(greedy_policy(action_values), epsilon, action_values)


def softmax_policy(action_values: Array, inverse_temperature: Scalar) -> Array:
    """Return probabilities in proportion to exp(β q), for β ≥ 0.

    >>> softmax_policy(jnp.array([1e4, 0.0]), 100.0).tolist()
    [1.0, 0.0]
    """
    odds = jnp.exp(inverse_temperature * _shortfalls(action_values))
    odds = jnp.where(_allowed(action_values), odds, 0)
    return odds * (1 / jnp.sum(odds))


def epsilon_softmax_policy(
    action_values: Array, inverse_temperature: Scalar, epsilon: Scalar
) -> Array:
    """Return the softmax policy, mixed with a share ε of the uniform one."""
    return _explore(softmax_policy(action_values, inverse_temperature), epsilon, action_values)


def softmax_lipschitz(inverse_temperature: Scalar, feature_spread: Scalar = 2.0) -> Scalar:
    """Return softmax's constant βΔ/4; ε-softmax has 1 − ε times as much.

    Δ is the largest distance between two actions' features in one state: at most 2 for features
    of norm at most 1.
    """
    return inverse_temperature * feature_spread / 4


def mellowmax_policy(action_values: Array, omega: Scalar) -> Array:
    """Return the softmax whose mean value is ln(mean exp(ωq))/ω (Asadi and Littman, 2017)."""
    scaled = omega * _shortfalls(action_values)
    allowed = _allowed(action_values)
    target = jnp.log1p(jnp.sum(jnp.expm1(scaled)) / jnp.sum(allowed, dtype=scaled.dtype))

    def policy(share: Array) -> Array:
        odds = jnp.where(allowed, jnp.exp(share * scaled), 0)
        return odds * (1 / jnp.sum(odds))

    def excess_and_slope(share: Array) -> tuple[Array, Array]:
        probabilities = policy(share)
        mean = jnp.sum(probabilities * scaled)
        return mean - target, jnp.sum(probabilities * (scaled - mean) * (scaled - mean))

    # β = share·ω, and the share lies in (0, 1): ln mean exp(s·x) is convex in s and 0 at 0.
    def bisect(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        over = excess_and_slope(jnp.exp(middle))[0] > 0
        return jnp.where(over, low, middle), jnp.where(over, middle, high)

    # The root is near 1/2 for close values, and near 1/range for distant ones.
    floor = -jnp.log1p(-jnp.min(scaled)) - 3
    bracket = lax.fori_loop(0, _BISECTIONS, bisect, (floor, jnp.zeros_like(floor)))
    low, high = lax.stop_gradient(jnp.exp(jnp.stack(bracket)))
    share = (low + high) / 2
    for _ in range(_NEWTON_STEPS):
        excess, slope = excess_and_slope(share)
        flat = slope < 1e-12
        share = share - jnp.where(flat, 0, excess / jnp.where(flat, 1, slope))
        share = jnp.clip(share, low / 2, high * 2)
    return policy(share)
