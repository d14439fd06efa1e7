"""The memory of a learner with an eligibility trace."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgtd.kernels import SparseWeights, Transition, accumulate_trace
from jaxgtd.kernels.transition import Scalar, Vector
from jaxgtd.typing import PyTree


class Trace(NamedTuple):
    vector: Vector
    discount: Array  # of the latest transition, so 0 at the start of an episode


def empty_trace(weights: Vector) -> Vector:
    """Return an empty trace; None beside sparse weights, which a learner takes only with λ = 0."""
    if isinstance(weights, SparseWeights):
        return None
    return Trace(jnp.zeros_like(weights), jnp.zeros((), weights.dtype))


def vector_of(trace: Trace | None) -> Array | None:
    return None if trace is None else trace.vector


def extended(
    trace: Trace | None, transition: Transition, trace_decay: float, emphasis: Scalar = 1.0
) -> Vector:
    if trace is None:
        return None
    vector = accumulate_trace(trace.vector, transition, trace.discount * trace_decay, emphasis)
    return Trace(vector, jnp.asarray(transition.discount, vector.dtype))


def _is_trace(node: object) -> bool:
    return isinstance(node, Trace)


def holds_trace(state: PyTree) -> bool:
    return any(map(_is_trace, jax.tree.leaves(state, _is_trace)))


def cut_traces(state: PyTree, ended: Array) -> PyTree:
    """Return a learner's state, with its traces left behind if the episode has ended."""

    def cut(node: PyTree) -> PyTree:
        if not _is_trace(node):
            return node
        return node._replace(discount=jnp.where(ended, 0, node.discount))

    return jax.tree.map(cut, state, is_leaf=_is_trace)
