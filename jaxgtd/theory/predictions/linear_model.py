"""A linear learner on a finite problem: its sample matrices, and the moments that they move."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxgtd.errors import Unavailable
from jaxgtd.theory.chains.streams import SampleStream, covariance_cost
from jaxgtd.theory.predictions.floors import StationaryMoments, stable_step, stationary_moments
from jaxgtd.theory.predictions.models import FixedPointModel, above_rounding
from jaxgtd.theory.predictions.moments import MOST_MOMENTS, ByNode, Process
from jaxgtd.theory.work import CALL
from jaxgtd.typing import Floats


class Samples(NamedTuple):
    """Sample i moves z by Σₖ αᵏ (b̂ − Âz), where `updates` maps each power k to all Â and b̂."""

    stream: SampleStream
    updates: dict[int, tuple[Floats, Floats]]

    def about(self, centre: Floats) -> dict[int, tuple[Floats, Floats]]:
        """Return the updates of z − centre."""
        return {k: (a, b - a @ centre) for k, (a, b) in self.updates.items()}

    def recurring(self) -> "Samples":
        """Return the samples that recur for ever."""
        kept = np.flatnonzero(self.stream.distribution)
        return Samples(
            self.stream.only(kept), {k: (a[kept], b[kept]) for k, (a, b) in self.updates.items()}
        )

    def with_midpoint(self) -> "Samples":
        """Return the extragradient step, which takes its direction one step on."""
        a, b = self.updates[1]
        return Samples(self.stream, {1: (a, b), 2: (-a @ a, -np.einsum("iab,ib->ia", a, b))})


class LinearModel(FixedPointModel):
    """Takes `FixedPointModel`'s arguments, and these.

    Args:
        samples: Makes each sample's matrices. They cover the whole state, as the next two do.
        origin: The state at the start.
        state_limit: The state's limit. It is `limit`, followed by any variables such as momentum.
        projects: Whether a projection may act on the way there.
    """

    has_curve, extragradient = True, False
    nodes = 1  # at least this many states have moments of their own

    def __init__(
        self,
        *arguments: Any,
        samples: Callable[[], Samples],
        origin: Floats,
        state_limit: Floats,
        projects: bool,
    ) -> None:
        super().__init__(*arguments)
        self._make_samples, self._origin, self._state_limit = samples, origin, state_limit
        self._projects = projects
        self._stationary: dict[float, StationaryMoments | None] = {}
        self._stable = 0.0  # the largest constant step known to be stable

    @cached_property
    def _samples(self) -> Samples:
        return self._make_samples()

    @property
    def _all_slow(self) -> bool:
        return self._state_limit.size == self.limit.size

    @cached_property
    def _drift(self) -> Floats:
        if self.unbiased or not self._all_slow:
            return super().drift()
        recurring = self._samples.recurring()
        stream, updates = recurring.stream, recurring.about(self.limit)
        matrices, noise = updates[1]
        self.budget.spend(covariance_cost(len(noise), stream.nodes, noise.shape[1]), "the bias")
        drift = -np.einsum("iab,ib->a", matrices, stream.lagged_noise_sums(noise))
        if 2 in updates:
            drift += stream.distribution @ updates[2][1]
        own = self.inverse @ self.basis.T @ (stream.distribution[:, None] * noise).T
        return drift @ self.basis * above_rounding(self.inverse @ (drift @ self.basis), own)

    def drift(self) -> Floats:
        return self._drift

    def start(self) -> Floats:
        if self._projects:
            raise Unavailable("the start weighs on this average, and projection changes how much.")
        return (self._origin - self.limit) @ self.basis if self._all_slow else super().start()

    def step_limits(self) -> tuple[float, float]:
        if not self.extragradient:
            return super().step_limits()
        fastest = float(np.abs(self.rates).max())
        return 1 / fastest, 2 / fastest

    def growth(self, sizes: Floats) -> Floats:
        moves = np.outer(sizes, self.rates)
        return np.abs(1 - moves + moves**2) if self.extragradient else super().growth(sizes)

    def _process(self, samples: Samples, centre: Floats) -> Process:
        return Process.of(
            samples.stream, samples.about(centre), self._origin - centre, self.directions
        )

    @cached_property
    def process(self) -> Process:
        """A whole run, measured from θ* even if the learner tends elsewhere."""
        target = self.solution.fixed_point
        return self._process(
            self._samples, np.concatenate([target, self._state_limit[target.size :]])
        )

    @cached_property
    def _stationary_step(self) -> ByNode:
        """The step of the moments, once transient states are left behind."""
        if self.nodes * self.measured**2 > 2 * MOST_MOMENTS:
            raise Unavailable("there are too many moments.")
        return ByNode(self._process(self._samples.recurring(), self._state_limit))

    def stationary(self, size: float) -> StationaryMoments | None:
        """Return the limits under a constant step, or None if it is unstable in mean square."""
        if size not in self._stationary:
            self._stationary[size] = stationary_moments(self._stationary_step, size, self.budget)
        return self._stationary[size]

    def is_stable(self, size: float) -> bool:
        """A step below one that is stable in mean square is taken to be so, untested."""
        if size > self._stable and self.stationary(size) is not None:
            self._stable = size
        return size <= self._stable

    @cached_property
    def _edge(self) -> float:
        # The search starts from the learner's own limit, so every sweep finds the same step.
        return stable_step(self._stationary_step, self.step_limits()[1], self.budget)

    def stable_step(self, unstable: float) -> float:
        """Return a step that is stable in mean square, and is within 10% of one that is not."""
        if math.isinf(self.step_limits()[1]):
            return stable_step(self._stationary_step, unstable, self.budget)
        return self._edge

    def release(self) -> None:
        vars(self).pop("_stationary_step", None)

    @cached_property
    def _extremes(self) -> tuple[float, float, float]:
        """The largest ‖Â‖, ‖b̂‖, and rate at which −Â can lengthen a vector."""
        matrices, offsets = self._samples.updates[1]
        self.budget.spend(len(offsets) * (CALL + 100 * matrices[0].size), "the test of the radius")
        lengthening = -np.linalg.eigvalsh(matrices + matrices.mT)[:, 0].min() / 2
        norms = (
            np.linalg.norm(rows.reshape(len(rows), -1), axis=1) for rows in (matrices, offsets)
        )
        largest, push = (float(each.max()) for each in norms)
        return largest, push, max(0.0, float(lengthening))

    def reach(self, total: float, squares: float) -> float:
        """Return a bound on ‖z‖ in every run, given bounds on Σα and Σα²."""
        if not self.first_order:
            return math.inf
        largest, push, lengthening = self._extremes
        second_order = largest * squares if self.extragradient else 0.0
        length = np.linalg.norm(self._origin) + push * (total + second_order)
        growth = lengthening * total + largest * (largest * squares / 2 + second_order)
        return float(length * np.exp(min(growth, 600)))
