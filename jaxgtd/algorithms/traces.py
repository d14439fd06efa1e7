"""The memory of a learner with an eligibility trace."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgtd.kernels import Transition, accumulate_trace
from jaxgtd.kernels.transition import Scalar


class Trace(NamedTuple):
    vector: Array
    discount: Array  # of the latest transition, so 0 at the start of an episode


def empty_trace(weights: Array) -> Trace:
    return Trace(jnp.zeros_like(weights), jnp.zeros((), weights.dtype))


def extended(
    trace: Trace, transition: Transition, trace_decay: float, emphasis: Scalar = 1.0
) -> Trace:
    vector = accumulate_trace(trace.vector, transition, trace.discount * trace_decay, emphasis)
    return Trace(vector, jnp.asarray(transition.discount, vector.dtype))
