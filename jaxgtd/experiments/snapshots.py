"""From one run's state to what its metrics read. Trace these with 64-bit types on."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxgtd.experiments.program import Run, Step
from jaxgtd.kernels import sparse
from jaxgtd.kernels.averaging import average_sums
from jaxgtd.metrics.base import Snapshot
from jaxgtd.typing import PyTree


def _widened(tree: PyTree) -> PyTree:
    def widened(leaf: Array) -> Array:
        return leaf.astype(float) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(widened, tree)


def running_sums(run: Run, vectors: PyTree) -> list[Array]:
    """Return Σ weight·vector for each of an averaged run's vectors, and then Σ weight."""
    points, weight = average_sums(_widened(run.average))
    kept = [sparse.weighted_sum(each) for each in sparse.sparse_weights_in(_widened(vectors))]
    return [*(kept or jax.tree.leaves(points)), weight]


def _estimates(run: Run, vectors: PyTree, skipped: list[Array] | None) -> list[Array]:
    """Return the estimate, and the second vector if there is one, averaged if they are to be."""
    latest = sparse.map_sparse_weights(sparse.SparseWeights.dense, _widened(vectors))
    if run.average is None:
        return jax.tree.leaves(latest)
    sums = running_sums(run, vectors)
    *totals, weight = sums if skipped is None else map(jnp.subtract, sums, skipped)
    pairs = zip(jax.tree.leaves(latest), totals, strict=True)
    return [jnp.where(weight == 0, last, total / weight) for last, total in pairs]


def snapshot(step: Step, run: Run, vectors: PyTree, skipped: list[Array] | None = None) -> Snapshot:
    """Return a run as its metrics see it.

    Args:
        step: The experiment's step.
        run: The run's own state.
        vectors: Its estimate, and its second weight vector or None.
        skipped: The running sums of the part of the run that a tail average leaves out.
    """
    weights, *second = _estimates(run, vectors, skipped)
    state, _, _, tally, episodes, logs = _widened(run)
    auxiliary = second[0] if second else None
    return Snapshot(weights, auxiliary, tally, episodes, logs, step.shown_state(state))
