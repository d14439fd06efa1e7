"""A learner's state as one vector, and its update as a function of that vector.

An update is expanded in the step size, z' − z = f₀ + α f₁ + α² f₂ + ...
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxgtd.engines.dependence import degree_in, with_true_derivatives
from jaxgtd.errors import Unavailable
from jaxgtd.experiments.base import Experiment
from jaxgtd.kernels.parameters import merge, split, with_fields
from jaxgtd.typing import PyTree

_FAR = 1e100  # a radius that no probe reaches

Numbers = Sequence[ArrayLike]  # a learner's, as `split` gives them


class Form(NamedTuple):
    """What the update's trace shows, and so holds at every state, sample and time."""

    is_affine: bool  # in the state
    step_degree: float  # as a polynomial in the step size
    reads_counts: bool  # the whole numbers in the state


class Coordinates:
    """The floats of a learner's state as one float64 vector z, which starts with its estimate.

    `numbers` are the learner's with its radius out of reach, and `own_numbers` those that it has.
    """

    def __init__(self, experiment: Experiment) -> None:
        learner = self._learner = experiment.algorithm.learner
        self.numbers, self.structure = split(learner)
        self.own_numbers = self.numbers
        if experiment.traits.radius is not None:
            self.own_numbers = split(with_fields(learner, radius=experiment.traits.radius))[0]
            self.numbers, self.structure = split(with_fields(learner, radius=_FAR))
            self._learner = with_fields(learner, radius=math.inf)
        self._first = learner.init(jnp.asarray(experiment.initial_weights))
        kinds = map(jnp.result_type, jax.tree.leaves(self._first))
        self._floats = [jnp.issubdtype(kind, jnp.floating) for kind in kinds]
        self._order = np.arange(sum(map(np.size, self._float_leaves(self._first))))
        estimate = jax.jit(lambda state: learner.estimate(state)).trace(self._first).lojax.jaxpr
        # Numbering the state's entries shows which of them the estimate is.
        picked = np.asarray(learner.estimate(self.state(self._order + 1.0))) - 1
        again = np.asarray(learner.estimate(self.state(-np.sqrt(self._order + 1.0))))
        is_linear = degree_in(estimate, self._floats) == 1 and not degree_in(estimate, self._counts)
        is_part = np.isin(picked, self._order).all() and np.array_equal(again, -np.sqrt(picked + 1))
        if not (is_linear and is_part):
            raise Unavailable("the estimate is computed from the state, and is not a part of it.")
        self._order = np.concatenate([picked.astype(int), np.setdiff1d(self._order, picked)])
        self.origin = np.asarray(self.vector(self._first))

    @property
    def _counts(self) -> list[bool]:
        return [not is_float for is_float in self._floats]

    def _float_leaves(self, state: PyTree) -> list[Array]:
        pairs = zip(jax.tree.leaves(state), self._floats, strict=True)
        return [leaf for leaf, is_float in pairs if is_float]

    def vector(self, state: PyTree) -> Array:
        return jnp.concatenate(list(map(jnp.ravel, self._float_leaves(state))))[self._order]

    def state(self, z: Array | np.ndarray) -> PyTree:
        """Return the state at z. Its whole numbers are as they start."""
        flat, (leaves, tree) = z[np.argsort(self._order)], jax.tree.flatten(self._first)
        for place in np.flatnonzero(self._floats):
            size, shape = np.size(leaves[place]), np.shape(leaves[place])
            leaves[place], flat = flat[:size].reshape(shape), flat[size:]
        return jax.tree.unflatten(tree, list(map(jnp.asarray, leaves)))

    def form(self, sample: PyTree) -> Form:
        def moved(state: PyTree, size: Array, sample: PyTree) -> list[Array]:
            return self._float_leaves(self._learner.update(state, sample, size))

        update = jax.jit(moved).trace(self._first, np.float64(1), sample).lojax.jaxpr
        in_step = degree_in(update, [*[False] * len(self._floats), True])
        is_affine = degree_in(update, self._floats) <= 1
        return Form(is_affine, in_step, degree_in(update, self._counts) > 0)

    def change(self, numbers: Numbers, z: Array, sample: PyTree, size: ArrayLike) -> Array:
        """Return z' − z, as the runs compute it."""
        learner = merge(self.structure, numbers)
        return self.vector(learner.update(self.state(z), sample, size)) - z

    def terms(self, numbers: Numbers, z: Array, sample: PyTree) -> Array:
        """Return [3, n]: f₀, f₁ and f₂."""
        change = with_true_derivatives(self.change)

        def first(size: Array) -> tuple[Array, Array]:
            return jax.jvp(lambda size: change(numbers, z, sample, size), (size,), (1.0,))

        (f0, f1), (_, f2) = jax.jvp(first, (jnp.zeros(()),), (jnp.ones(()),))
        return jnp.stack([f0, f1, f2 / 2])

    def expansion(self, numbers: Numbers, z: Array, sample: PyTree) -> tuple[Array, Array]:
        """Return the Jacobians of the terms, and the terms."""
        return jax.jacfwd(lambda z: (self.terms(numbers, z, sample),) * 2, has_aux=True)(z)
