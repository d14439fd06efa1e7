"""Errors: distances from the exact answer."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxgtd.metrics import distances, gaps
from jaxgtd.metrics.base import BuiltInMetric, Snapshot, Subject, WithoutAnswer
from jaxgtd.typing import Floats

# Each makes a function of the weights from a solution.
_DISTANCES = {
    "squared_error": distances.squared_error,
    "max_error": distances.max_error,
    "mspbe": distances.mspbe,
    "rmspbe": distances.rmspbe,
    "neu": distances.neu,
    "value_error": distances.value_error,
    "estimation_error": distances.estimation_error,
}
# Each makes a function of both weight vectors from a game.
_GAME_ERRORS = {"gap": gaps.gap, "tracking_error": gaps.tracking_error}


def _nearest(squared_errors: list[Partial], run: Snapshot) -> Array:
    return jnp.argmin(jnp.stack([each(run.weights) for each in squared_errors]))


def _of_weights(error: Partial, run: Snapshot) -> Array:
    return error(run.weights)


def _of_both_vectors(error: Partial, run: Snapshot) -> Array:
    return error(run.weights, run.auxiliary)


def _from_nearest(nearest: Partial, errors: list[Partial], run: Snapshot) -> Array:
    return jnp.stack([error(run) for error in errors])[nearest(run)]


@dataclass(frozen=True)
class Nearest:
    """Says which of the solutions a run is nearest to."""

    solutions: tuple[Any, ...]

    def function(self, example: Snapshot) -> Partial:
        return Partial(_nearest, list(map(distances.squared_error, self.solutions)))


@dataclass(frozen=True)
class Error:
    """Measures a run against the solution that it is nearest to, or against its game."""

    name: str
    solutions: tuple[Any, ...]
    games: tuple[Any, ...]

    @classmethod
    def of(cls, name: str, subject: Subject) -> "Error":
        solutions = tuple(subject.exact.references(name))
        games = [subject.exact.game(name, each) for each in solutions if name in _GAME_ERRORS]
        return cls(name, solutions, tuple(games))

    def function(self, example: Snapshot) -> Partial:
        if self.games:
            errors = [Partial(_of_both_vectors, _GAME_ERRORS[self.name](g)) for g in self.games]
        else:
            errors = [Partial(_of_weights, _DISTANCES[self.name](s)) for s in self.solutions]
        if len(errors) == 1:
            return errors[0]
        return Partial(_from_nearest, Nearest(self.solutions).function(example), errors)

    def by_theory(self, weights: Floats, auxiliary: Floats) -> float:
        """Return the error of one point by `theory`'s own formula, which compiles nothing."""
        nearest = 0
        if len(self.solutions) > 1:
            nearest = int(np.argmin([each.squared_error(weights) for each in self.solutions]))
        formula = getattr((self.games or self.solutions)[nearest], self.name)
        errors = formula(weights[None], auxiliary[None]) if self.games else formula(weights[None])
        return float(errors[0])


def _error(name: str, meaning: str) -> BuiltInMetric:
    return BuiltInMetric(name, meaning, functools.partial(Error.of, name), is_error=True)


def _weights(run: Snapshot) -> Array:
    return run.weights


METRICS = (
    _error("squared_error", "‖θ − θ*‖², to the nearest solution"),
    _error("max_error", "‖θ − θ*‖∞, the largest error of any weight"),
    _error("mspbe", "(b − Aθ)ᵀC⁺(b − Aθ), with no factor ½"),
    _error("rmspbe", "the root of mspbe"),
    _error("neu", "‖b − Aθ‖²"),
    _error("value_error", "‖V − Φθ‖, weighted by the stationary distribution"),
    _error("estimation_error", "‖Φ(θ − θ*)‖, weighted by the stationary distribution"),
    _error("gap", "the primal-dual gap over the balls or boxes"),
    _error("tracking_error", "‖h − M⁺(b − Aθ)‖² for the second weight vector h"),
    BuiltInMetric(
        "weights", "the estimate itself", lambda _: WithoutAnswer(_weights), dims=("feature",)
    ),
)

# This one is added wherever a cell has several fixed points.
NEAREST = BuiltInMetric(
    "nearest_fixed_point",
    "which fixed point a run is nearest to",
    lambda subject: Nearest(tuple(subject.exact.references("nearest_fixed_point"))),
    higher_is_better=None,
)
