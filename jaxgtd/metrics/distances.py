"""The errors of one weight vector θ, in JAX. `theory` states the same formulas in NumPy.

Each public function takes an exact solution, and returns a function of θ that carries the
solution's arrays. Rows and columns of zeros may be added to any matrix here without changing an
error, so that problems of different ranks can be measured together.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from scipy import sparse

from jaxgtd.metrics.base import Reference
from jaxgtd.theory.solutions.saddle import SaddleSolution
from jaxgtd.theory.solutions.solution import FixedPoint, Solution
from jaxgtd.theory.solutions.tabular import TabularSolution
from jaxgtd.typing import Floats

# The rows of a sparse matrix are padded to one length, which is at most this many times their mean.
_MOST_PADDING = 4


def _minus(point: Array, weights: Array) -> Array:
    return weights - point


def _where_seen(point: Array, seen: Array, weights: Array) -> Array:
    return jnp.where(seen, weights - point, 0)


def _across(point: Array, free: Array, weights: Array) -> Array:
    offsets = weights - point
    return offsets - (free @ offsets) @ free


def _offsets(solution: Reference) -> Partial:
    """Return θ less the nearest solution."""
    if isinstance(solution, FixedPoint):
        return Partial(_minus, solution.vector)
    if isinstance(solution, SaddleSolution) or not solution.free_count:
        return Partial(_minus, solution.fixed_point)
    if isinstance(solution, TabularSolution):
        return Partial(_where_seen, solution.fixed_point, solution.seen)
    return Partial(_across, solution.fixed_point, solution.free_directions)


def _dense_residuals(A: Array, b: Array, weights: Array) -> Array:
    return b - A @ weights


def residuals(solution: Solution) -> Partial:
    """Return b − Aθ."""
    return Partial(_dense_residuals, solution.A, solution.b)


def _padded_rows(matrix: sparse.csr_array, right: Floats) -> list[tuple[np.ndarray, ...]]:
    """Return sparse equations in groups of rows: their entries, columns and right sides.

    A product is then a gather and a sum. Adding the entries up by row would be a scatter, whose
    order a GPU does not repeat.
    """
    lengths = np.diff(matrix.indptr)
    groups, left = list[tuple[np.ndarray, ...]](), np.arange(lengths.size)
    while left.size:
        short = lengths[left] <= _MOST_PADDING * lengths[left].mean()
        rows, left = left[short], left[~short]
        positions = np.arange(lengths[rows].max())
        inside = positions < lengths[rows, None]
        entries = np.where(inside, matrix.indptr[rows, None] + positions, -1)
        values, columns = (np.append(each, 0)[entries] for each in (matrix.data, matrix.indices))
        groups.append((values, columns.astype(np.int32), right[rows]))
    return groups


def _sparse_residuals(groups: list[tuple[Array, Array, Array]], weights: Array) -> Array:
    return jnp.concatenate(
        [
            right - jnp.sum(values * weights.take(columns, mode="clip"), axis=1)
            for values, columns, right in groups
        ]
    )


def _bellman_errors(solution: TabularSolution, scales: Floats) -> Partial:
    """Return the entries of scales · (r + γPθ − θ), in some order."""
    matrix = sparse.csr_array(sparse.diags_array(scales) @ solution.bellman)
    return Partial(_sparse_residuals, _padded_rows(matrix, scales * solution.rewards))


def _squared_norm(vector: Partial, weights: Array) -> Array:
    return jnp.sum(vector(weights) ** 2)


def _weighted_squared_norm(vector: Partial, distribution: Array, weights: Array) -> Array:
    return jnp.sum(distribution * vector(weights) ** 2)


def _quadratic_form(vector: Partial, root: Array, weights: Array) -> Array:
    return jnp.sum((vector(weights) @ root) ** 2)


def _largest(vector: Partial, weights: Array) -> Array:
    return jnp.max(jnp.abs(vector(weights)))


def _root(square: Partial, floor: Array, weights: Array) -> Array:
    return jnp.sqrt(square(weights) + floor)


def squared_error(solution: Reference) -> Partial:
    return Partial(_squared_norm, _offsets(solution))


def max_error(solution: Reference) -> Partial:
    return Partial(_largest, _offsets(solution))


def neu(solution: Solution) -> Partial:
    if isinstance(solution, TabularSolution):
        return Partial(_squared_norm, _bellman_errors(solution, solution.distribution))
    return Partial(_squared_norm, residuals(solution))


def mspbe(solution: Solution) -> Partial:
    if isinstance(solution, TabularSolution):
        return Partial(_squared_norm, _bellman_errors(solution, np.sqrt(solution.distribution)))
    return Partial(_quadratic_form, residuals(solution), solution.whitening)


def rmspbe(solution: Solution) -> Partial:
    return Partial(_root, mspbe(solution), 0.0)


def estimation_error(solution: Solution) -> Partial:
    if isinstance(solution, TabularSolution):
        square = Partial(_weighted_squared_norm, _offsets(solution), solution.distribution)
    else:
        square = Partial(_quadratic_form, _offsets(solution), solution.value_norm)
    return Partial(_root, square, 0.0)


def value_error(solution: Solution) -> Partial:
    if isinstance(solution, TabularSolution):
        return estimation_error(solution)
    best, floor = solution.best_fit
    square = Partial(_quadratic_form, Partial(_minus, best), solution.value_norm)
    return Partial(_root, square, floor)
