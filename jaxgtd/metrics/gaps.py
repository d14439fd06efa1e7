"""The errors of a pair (x, y) that plays a game, in JAX. `theory` states them in NumPy too.

Each public function takes a game, and returns a function of a run's two weight vectors.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxgtd.metrics.distances import residuals
from jaxgtd.problems.saddle import Ball, Box, Domain
from jaxgtd.theory.solutions.quadratics import NEWTON_STEPS, SWEEPS, Concave
from jaxgtd.theory.solutions.saddle import SaddleSolution
from jaxgtd.theory.solutions.solution import Game


def _anywhere(axes: Array, curvatures: Array, slopes: Array) -> Array:
    turned = slopes @ axes
    return jnp.sum(turned**2 / jnp.where(turned == 0, 1, curvatures)) / 2


def _in_ball(axes: Array, curvatures: Array, radius: Array, slopes: Array) -> Array:
    """Minimise the dual ½ Σ g²/(m + μ) + ½ μR² over μ ≥ 0 (Moré and Sorensen, 1983)."""
    turned, floor = slopes @ axes, jnp.maximum(curvatures, 1e-150)

    def squared_norm(shift: Array) -> Array:
        return jnp.sum((turned / (floor + shift)) ** 2)

    def is_outside(state: tuple[Array, Array, Array]) -> Array:
        _, squared, steps = state
        return (jnp.sqrt(squared) > radius * (1 + 1e-10)) & (steps < NEWTON_STEPS)

    def newton_step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        shift, squared, steps = state
        bend = jnp.sum((turned / (floor + shift)) ** 2 / (floor + shift))
        shift += (jnp.sqrt(squared) / radius - 1) * squared / bend
        return shift, squared_norm(shift), steps + 1

    # No coordinate of the maximiser exceeds R, so this μ is at or below the root, from where
    # Newton's method on 1/‖y‖ rises to it without overshooting.
    shift = jnp.max(jnp.abs(turned) / radius - floor, initial=0)
    first = shift, squared_norm(shift), jnp.int32(0)
    shift, _, _ = lax.while_loop(is_outside, newton_step, first)
    return (jnp.sum(turned * (turned / (floor + shift))) + shift * radius * radius) / 2


def _in_box(matrix: Array, low: Array, high: Array, slopes: Array) -> Array:
    """Maximise one coordinate at a time, until no move within the box can gain."""
    diagonal = jnp.maximum(jnp.diag(matrix), 1e-150)

    def move(i: Array, point: Array) -> Array:
        moved = point[i] + (slopes[i] - matrix[i] @ point) / diagonal[i]
        return point.at[i].set(jnp.clip(moved, low[i], high[i]))

    def can_gain(state: tuple[Array, Array]) -> Array:
        point, sweeps = state
        gradient = slopes - matrix @ point
        gain = jnp.sum(jnp.maximum(gradient * (low - point), gradient * (high - point)))
        return (gain > 1e-12 * (1 + jnp.sum(jnp.abs(slopes * point)))) & (sweeps < SWEEPS)

    def sweep(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.fori_loop(0, slopes.size, move, state[0]), state[1] + 1

    point, _ = lax.while_loop(can_gain, sweep, (jnp.clip(0, low, high), jnp.int32(0)))
    return slopes @ point - point @ matrix @ point / 2


def maximum(concave: Concave, domain: Domain) -> Partial:
    """Return the largest gᵀy − ½ yᵀMy over the domain, as a function of g."""
    if isinstance(domain, Ball):
        return Partial(_in_ball, concave.axes, concave.curvatures, domain.radius)
    if isinstance(domain, Box):
        ends = (np.broadcast_to(end, len(concave.matrix)) for end in (domain.low, domain.high))
        return Partial(_in_box, concave.matrix, *ends)
    return Partial(_anywhere, concave.axes, concave.curvatures)


def _td_gap(
    A: Array, b: Array, M: Array, radius: Array, over_y: Partial, x: Array, y: Array
) -> Array:
    lowest = y @ b - y @ M @ y / 2 - radius * jnp.sqrt(jnp.sum((y @ A) ** 2))
    return jnp.maximum(over_y(b - A @ x) - lowest, 0)


def _saddle_gap(
    slopes: tuple[Array, Array], hessian: Array, maxima: list[Partial], z: Array, _: None
) -> Array:
    (slope_x, slope_y), (over_x, over_y), cut = slopes, maxima, slopes[0].size
    x, y, cross = z[:cut], z[cut:], hessian[:cut, cut:]
    highest = over_y(slope_y + x @ cross) + x @ slope_x + x @ hessian[:cut, :cut] @ x / 2
    lowest = -over_x(-slope_x - cross @ y) + y @ slope_y + y @ hessian[cut:, cut:] @ y / 2
    return jnp.maximum(highest - lowest, 0)


def gap(game: Game | SaddleSolution) -> Partial:
    """Return the best L(x, ·) less the least L(·, y). A saddle problem's estimate is (x, y)."""
    if isinstance(game, SaddleSolution):
        problem = game.problem
        maxima = [maximum(game.over_x, problem.x_domain), maximum(game.over_y, problem.y_domain)]
        slopes = tuple(np.split(game.slope, [problem.x_size]))
        return Partial(_saddle_gap, slopes, game.hessian, maxima)
    assert game.radius is not None
    over_y = maximum(game.concave, Ball(game.radius))
    return Partial(_td_gap, game.solution.A, game.solution.b, game.M, game.radius, over_y)


def _tracking_error(residual: Partial, inverse: Array, x: Array, y: Array) -> Array:
    return jnp.sum((y - residual(x) @ inverse) ** 2)


def tracking_error(game: Game) -> Partial:
    """Return ‖y − M⁺(b − Ax)‖²."""
    return Partial(_tracking_error, residuals(game.solution), game.inverse)
