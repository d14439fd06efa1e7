"""A learner's update on many samples at once, with its derivatives and its root."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxgtd.errors import Unavailable, users_code
from jaxgtd.experiments.base import Experiment
from jaxgtd.experiments.linearising.coordinates import Coordinates, Form
from jaxgtd.theory.predictions import timescales
from jaxgtd.theory.solutions import roots
from jaxgtd.theory.work import CALL, Budget
from jaxgtd.typing import Floats, PyTree

COMPILING = 5e7  # what tracing and compiling a learner counts as, in the budget
EVALUATING = 100 * CALL  # and calling what was compiled
DIFFERENTIATING = "differentiating the update"

MeanTerms = Callable[[Floats], tuple[Floats, Floats]]  # the mean terms at z, and their Jacobians


class Expansion(NamedTuple):
    """The update of each sample at one point."""

    slopes: Floats  # [sample, 3, n, n]: the Jacobians of the terms
    terms: Floats  # [sample, 3, n]: f₀, f₁ and f₂

    def change(self, offset: Floats, size: float, orders: int = 3) -> Floats:
        """Return each sample's z' − z at this offset from the point, to first order in it."""
        near = (self.terms + self.slopes @ offset)[:, :orders]
        return np.tensordot(size ** np.arange(orders), near, (0, 1))


class Derivatives:
    """A learner's update on `count` samples at a time, and its root."""

    def __init__(self, experiment: Experiment, count: int, budget: Budget) -> None:
        name = experiment.algorithm.name
        self.name, self._budget, self._size = name, budget, experiment.features
        with jax.enable_x64(True), users_code(f"a step of {name}"):
            self.coordinates = found = Coordinates(experiment)
        entries = 3 * count * found.origin.size**2
        self.cost = EVALUATING + 20 * entries
        budget.spend(self.cost, DIFFERENTIATING, entries)

        def compiled() -> tuple[Callable[..., PyTree], ...]:
            budget.spend(COMPILING, DIFFERENTIATING)
            expansion = jax.vmap(found.expansion, (None, None, 0))
            return jax.jit(expansion), jax.jit(jax.vmap(found.change, (None, None, 0, None)))

        key = Derivatives, found.structure, found.origin.size, self._size
        self._expansion, self._changes = experiment.shared.once(key, compiled)

    def form(self, samples: PyTree) -> Form:
        with jax.enable_x64(True), users_code(f"a step of {self.name}"):
            return self.coordinates.form(jax.tree.map(lambda rows: rows[0], samples))

    def expanded(self, z: Floats, samples: PyTree) -> Expansion:
        self._budget.spend(self.cost, DIFFERENTIATING)
        try:
            with jax.enable_x64(True):
                parts = self._expansion(self.coordinates.numbers, z, samples)
        except Exception as error:  # the step itself has been traced, so this is a derivative's
            raise Unavailable(
                f"{self.name}'s update cannot be differentiated: {type(error).__name__}."
            ) from None
        return Expansion(*map(np.asarray, parts))

    def changes(self, z: Floats, samples: PyTree, size: float, projects: bool = False) -> Floats:
        """Return each sample's z' − z, with no derivative taken."""
        numbers = self.coordinates.own_numbers if projects else self.coordinates.numbers
        with jax.enable_x64(True):
            return np.asarray(self._changes(numbers, z, samples, size))

    def root(self, mean_at: MeanTerms, weights: Floats, is_affine: bool) -> Floats:
        """Return z*, near `weights` if the mean update is affine, and else where runs go."""

        def update(z: Floats) -> roots.Local:
            terms, slopes = mean_at(z)
            if not (np.isfinite(terms[:2]).all() and np.isfinite(slopes[:2]).all()):
                raise roots.Undefined(f"{self.name}'s update is not smooth near the fixed point.")
            try:
                parts = timescales.split(-slopes[0], self._size)
            except Unavailable as reason:
                raise roots.Undefined(reason) from None
            slow = parts.right @ parts.left
            h, jacobian = terms[0] + slow @ terms[1], slopes[0] + slow @ slopes[1]
            # b only sets the size of h's rounding, which does not vanish where z does.
            return roots.Local(h, jacobian, -jacobian, abs(jacobian) @ (1 + abs(z)))

        origin = self.coordinates.origin
        guess = np.concatenate([weights, origin[self._size :]])
        if not is_affine:
            return roots.only_limit(update, origin, guess, self._size)
        if (found := roots.newton(update, guess)) is None:
            raise Unavailable(f"no point was found at which {self.name}'s mean update is 0.")
        return found

    def check_against_differences(self, limit: Floats, samples: PyTree, here: Expansion) -> None:
        """Refuse derivatives that small moves of the state and the step size do not bear out."""
        size = 1e-3 / max(1.0, np.abs(here.slopes[:, 1]).max())
        nudge = 1e-6 * (1 + np.abs(limit).max()) * np.cos(np.arange(limit.size) ** 2.0)
        rounding = 1e-13 * (1 + np.abs(limit).max())
        centre = self.changes(limit, samples, size)
        pairs = [(centre, here.change(0 * nudge, size))]
        for side in (nudge, -nudge):
            moved = self.changes(limit + side, samples, size) - centre
            pairs.append((moved, here.change(side, size) - pairs[0][1]))
        for found, expected in pairs:
            if not (abs(found - expected) <= 1e-3 * abs(expected).max(axis=0) + rounding).all():
                raise Unavailable(
                    f"{self.name}'s update does not follow its derivatives at the limit: it has "
                    "a kink there, or a gradient is stopped inside a loop or a branch."
                )
