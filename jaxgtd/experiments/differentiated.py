"""The model of any smooth learner, from the derivatives of its own `update`.

On a finite problem the mean update is a finite sum over samples. So autodiff gives its root, its
Jacobian there, and the noise. That holds the learner's code to theory, but cannot find a bug in it.

Whatever moves at a step size of 0, such as momentum, is fast, and is reduced away by
`theory.timescales`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgtd.errors import Unavailable, users_code
from jaxgtd.experiments import stated
from jaxgtd.experiments.base import Experiment
from jaxgtd.experiments.coordinates import Coordinates, Form
from jaxgtd.experiments.linear_values import LinearValues
from jaxgtd.theory.chains.streams import SampleStream
from jaxgtd.theory.predictions import timescales
from jaxgtd.theory.predictions.linear_model import Samples
from jaxgtd.theory.predictions.models import DIFFERENTIATED, FixedPointModel, Model, above_rounding
from jaxgtd.theory.solutions import roots
from jaxgtd.theory.solutions.solution import Solution
from jaxgtd.theory.work import CALL, Budget
from jaxgtd.typing import Floats, PyTree

COMPILING = 5e7  # what tracing and compiling a learner counts as, in the budget
EVALUATING = 100 * CALL  # and calling what was compiled
DIFFERENTIATING = "differentiating the update"
_PROBES = 8  # pairs of points around the limit at which the model is held to the update

MeanTerms = Callable[[Floats], tuple[Floats, Floats]]  # the mean terms at z, and their Jacobians


def _same(found: Any, expected: Any, *sizes: Any) -> bool:
    scale = max(np.abs(each).max(initial=0) for each in (found, expected, *sizes))
    return bool(np.abs(found - expected).max(initial=0) <= 1e-9 * scale)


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

    def __init__(self, experiment: Experiment, count: int, budget: Budget, allowed: bool) -> None:
        name = experiment.algorithm.name
        if not allowed:
            raise Unavailable(f"{name} states no sample_matrices.")
        self._name, self._budget, self._size = name, budget, experiment.features
        with jax.enable_x64(True), users_code(f"a step of {name}"):
            self.coordinates = found = Coordinates(experiment)
        entries = 3 * count * found.origin.size**2
        self.cost = EVALUATING + 20 * entries
        budget.spend(self.cost, DIFFERENTIATING, entries)

        def compiled() -> tuple[Callable[..., PyTree], ...]:
            budget.spend(COMPILING, DIFFERENTIATING)
            expansion = jax.vmap(found.expansion, (None, None, 0))
            return jax.jit(expansion), jax.jit(jax.vmap(found.change, (None, None, 0, None)))

        key = "expansion", found.structure, found.origin.size, self._size
        self._expansion, self._changes = experiment.once(key, compiled)

    def form(self, samples: PyTree) -> Form:
        with jax.enable_x64(True), users_code(f"a step of {self._name}"):
            return self.coordinates.form(jax.tree.map(lambda rows: rows[0], samples))

    def expanded(self, z: Floats, samples: PyTree) -> Expansion:
        self._budget.spend(self.cost, DIFFERENTIATING)
        try:
            with jax.enable_x64(True):
                parts = self._expansion(self.coordinates.numbers, z, samples)
        except Exception as error:  # the step itself has been traced, so this is a derivative's
            raise Unavailable(
                f"{self._name}'s update cannot be differentiated: {type(error).__name__}."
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
                raise roots.Undefined(f"{self._name}'s update is not smooth near the fixed point.")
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
            raise Unavailable(f"no point was found at which {self._name}'s mean update is 0.")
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
                    f"{self._name}'s update does not follow its derivatives at the limit: it has "
                    "a kink there, or a gradient is stopped inside a loop or a branch."
                )


class Linearised(NamedTuple):
    """The slow coordinates near the limit."""

    matrix: Floats
    limit: Floats
    updates: Floats  # each sample's
    is_affine: bool  # whether the whole update is linear in z
    powers: list[int] | None  # those of the step size in the update, if it is a polynomial
    at_limit: Expansion
    departure: Callable[[Model, float], float]

    def describe(self, model: Model) -> None:
        model.source, model.first_order = DIFFERENTIATED, self.powers == [1]
        model.is_affine = self.is_affine
        if not (self.is_affine and self.powers):
            model.departure = functools.partial(self.departure, model)


def linearised(
    derivatives: Derivatives,
    limit: Floats,
    samples: PyTree,
    distribution: Floats,
    mean_slopes: Floats,
    weights: int,
    form: Form,
) -> Linearised:
    """Return the recursion of the slow coordinates, if the fast ones allow one."""
    here, seen = derivatives.expanded(limit, samples), distribution > 0
    slopes, terms = here
    if not np.isfinite(slopes[seen]).all():
        raise Unavailable("the update is not smooth at the limit.")
    if form.reads_counts:
        raise Unavailable("the update depends on a count that the learner keeps.")
    powers = [k for k in range(3) if k == 1 or terms[:, k].any() or slopes[:, k].any()]

    parts = timescales.split(-mean_slopes[0], weights)
    fast = np.eye(limit.size) - parts.right @ parts.left
    for each in (slopes[seen, 0] @ fast, parts.left @ slopes[seen, 1] @ fast):
        if not _same(each, each[:1], mean_slopes[:2]):
            raise Unavailable(
                "the learner keeps a memory that multiplies later samples, as a trace does."
            )
    if above_rounding(parts.left @ terms[seen, 0].T, terms, limit) or not _same(
        parts.left @ slopes[seen, 0], 0, slopes
    ):
        raise Unavailable("the weights move by more than the step size's order.")
    noise_map = parts.fast_noise_map(-mean_slopes[1])
    if not form.is_affine and above_rounding(terms[seen, 0] @ parts.fast_inverse.T, terms, limit):
        # Fast variables do not shrink with the step, so the update must be linear in them.
        shake = fast @ np.random.RandomState(0).standard_normal(limit.size)
        shaken = derivatives.expanded(limit + shake, samples)
        if not _same(shaken.slopes[:, :2] @ fast, slopes[:, :2] @ fast, slopes):
            raise Unavailable("the update is not linear in the learner's memory, as Adam's is not.")
    derivatives.check_against_differences(limit, samples, here)
    updates = terms[:, 1] @ parts.left.T + terms[:, 0] @ noise_map.T
    slow_limit = np.concatenate([limit[:weights], (parts.left @ limit)[weights:]])
    matrix = parts.matrix(-mean_slopes[1])

    def departure(model: Model, size: float) -> float:
        """Return by what share the real update differs from the model, where steps leave runs."""
        spreads, axes = np.linalg.eigh(size * model.lyapunov(model.matrix, model.covariance()))
        draws = np.random.RandomState(0).standard_normal((_PROBES, spreads.size))
        offsets = np.vstack([draws, -draws]) * np.sqrt(spreads.clip(0)) @ axes.T
        # A⁻¹ turns a fault in the mean update into the shift of the weights that it causes.
        shift = model.inverse @ model.basis.T @ parts.left / size
        shifts, faults = [], []
        for offset in offsets @ model.basis.T @ parts.right.T:
            found = derivatives.changes(limit + offset, samples, size, projects=True)
            expected = here.change(offset, size, orders=2)
            fault, whole = (found - expected)[seen] @ shift.T, expected[seen] @ shift.T
            shifts.append(distribution[seen] @ fault)
            faults.append([distribution[seen] @ (x**2).sum(axis=1) for x in (fault, whole)])
        in_mean = np.linalg.norm(shifts) / np.linalg.norm(offsets[:, : model.measured])
        return float(np.max([in_mean, np.sqrt(np.divide(*np.sum(faults, axis=0)))]))

    polynomial = powers if form.step_degree <= 2 else None
    return Linearised(matrix, slow_limit, updates, form.is_affine, polynomial, here, departure)


def fixed_point_parts(
    found: Linearised, stream: SampleStream, solution: Solution, budget: Budget
) -> tuple[Any, ...]:
    """Return the arguments of a `FixedPointModel`."""
    seen = found.updates[stream.distribution > 0]
    noisy = above_rounding(
        seen,
        found.at_limit.slopes[:, 1, :, : solution.b.size] @ found.limit[: solution.b.size],
        np.nan_to_num(solution.values),
    )
    noise = stated.sample_noise(stream, found.updates, budget) if noisy else None
    inputs = np.vstack([seen * noisy, found.limit])
    return found.matrix, inputs, found.limit, noise, solution, budget


def fixed_samples(
    derivatives: Derivatives, samples: Any, distribution: Floats, weights: Floats
) -> tuple[Floats, Linearised]:
    """Return the state's limit and the recursion there, where z has no effect on the samples."""

    def mean_at(z: Floats) -> tuple[Floats, Floats]:
        slopes, terms = derivatives.expanded(z, samples)
        return np.tensordot(distribution, terms, 1), np.tensordot(distribution, slopes, 1)

    form, origin = derivatives.form(samples), derivatives.coordinates.origin
    if form.is_affine:  # then any point shows wrong derivatives, which would hide the root
        derivatives.check_against_differences(
            origin, samples, derivatives.expanded(origin, samples)
        )
    limit = derivatives.root(mean_at, weights, form.is_affine)
    return limit, linearised(
        derivatives, limit, samples, distribution, mean_at(limit)[1], weights.size, form
    )


def evaluation_model(experiment: LinearValues, budget: Budget, allowed: bool) -> Model:
    solution = experiment.solvable()
    derivatives = Derivatives(experiment, experiment.finite().edges.state.size, budget, allowed)
    stream, samples = stated.distinct_samples(experiment)
    limit, found = fixed_samples(derivatives, samples, stream.distribution, solution.fixed_point)
    parts, (slopes, terms) = fixed_point_parts(found, stream, solution, budget), found.at_limit
    model: Model
    if found.is_affine and found.powers is not None:
        updates = {k: (-slopes[:, k], terms[:, k] - slopes[:, k] @ limit) for k in found.powers}
        origin = derivatives.coordinates.origin
        model = stated.linear_model(
            experiment, parts, lambda: Samples(stream, updates), origin, limit
        )
        model.unbiased &= found.powers == [1]
    else:
        model = FixedPointModel(*parts)
        if found.is_affine:
            model.no_curve = "the update is not a polynomial of degree 2 or less in the step size."
    found.describe(model)
    return model
