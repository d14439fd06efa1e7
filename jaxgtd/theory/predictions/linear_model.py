"""A linear learner on a finite problem, whose moments are known exactly."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jaxgtd.errors import Unavailable
from jaxgtd.theory.chains.streams import covariance_cost
from jaxgtd.theory.predictions.floors import StationaryMoments, stable_step, stationary_moments
from jaxgtd.theory.predictions.models import Model
from jaxgtd.theory.predictions.moments import MOST_MOMENTS, ByNode, Process
from jaxgtd.theory.predictions.noise import above_rounding
from jaxgtd.theory.predictions.updates import Linear, SampleMatrices
from jaxgtd.theory.work import CALL
from jaxgtd.typing import Floats


@dataclass(frozen=True, eq=False)
class LinearModel(Model):
    """A model whose update has its `linear` part."""

    _stationary: dict[float, StationaryMoments | None] = field(default_factory=dict)  # by step

    @property
    def _linear(self) -> Linear:
        assert self.update.linear is not None
        return self.update.linear

    @cached_property
    def _samples(self) -> SampleMatrices:
        return self._linear.samples()

    @property
    def _all_slow(self) -> bool:
        return self._linear.limit.size == self.update.limit.size

    @cached_property
    def drift(self) -> Floats:
        if self.update.unbiased or not self._all_slow:
            return super().drift
        recurring = self._samples.recurring()
        stream, updates = recurring.stream, recurring.about(self.update.limit)
        matrices, noise = updates[1]
        self.budget.spend(covariance_cost(len(noise), stream.nodes, noise.shape[1]), "the bias")
        drift = -np.einsum("iab,ib->a", matrices, stream.lagged_noise_sums(noise))
        if 2 in updates:
            drift += stream.distribution @ updates[2][1]
        own = self.inverse @ self.basis.T @ (stream.distribution[:, None] * noise).T
        return drift @ self.basis * above_rounding(self.inverse @ (drift @ self.basis), own)

    def start(self) -> Floats:
        if self._linear.projects:
            raise Unavailable("the start weighs on this average, and projection changes how much.")
        if not self._all_slow:
            return super().start()
        return (self._linear.origin - self.update.limit) @ self.basis

    def step_limits(self) -> tuple[float, float]:
        if not self._linear.extragradient:
            return super().step_limits()
        fastest = float(np.abs(self.rates).max())
        return 1 / fastest, 2 / fastest

    def growth(self, sizes: Floats) -> Floats:
        moves = np.outer(sizes, self.rates)
        return np.abs(1 - moves + moves**2) if self._linear.extragradient else super().growth(sizes)

    def _process(self, samples: SampleMatrices, centre: Floats) -> Process:
        start = self._linear.origin - centre
        return Process.of(samples.stream, samples.about(centre), start, self.directions)

    @cached_property
    def process(self) -> Process:
        """A whole run, measured from θ* even if the learner tends elsewhere."""
        assert self.solution is not None
        target = self.solution.fixed_point
        centre = np.concatenate([target, self._linear.limit[target.size :]])
        return self._process(self._samples, centre)

    @cached_property
    def _stationary_step(self) -> ByNode:
        """The step of the moments, once transient states are left behind."""
        if self._linear.nodes * self.measured**2 > 2 * MOST_MOMENTS:
            raise Unavailable("there are too many moments.")
        return ByNode(self._process(self._samples.recurring(), self._linear.limit))

    def stationary(self, size: float) -> StationaryMoments | None:
        if size not in self._stationary:
            self._stationary[size] = stationary_moments(self._stationary_step, size, self.budget)
        return self._stationary[size]

    def is_stable(self, size: float) -> bool:
        """A step below one that is stable in mean square is taken to be so, untested."""
        stable = (step for step, found in self._stationary.items() if found is not None)
        return size <= max(stable, default=0) or self.stationary(size) is not None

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
        """Let go of the large arrays that a test of stability made."""
        vars(self).pop("_stationary_step", None)

    @cached_property
    def _extremes(self) -> tuple[float, float, float]:
        """The largest ‖Â‖, ‖b̂‖, and rate at which −Â can lengthen a vector."""
        matrices, offsets = self._samples.updates[1]
        self.budget.spend(len(offsets) * (CALL + 100 * matrices[0].size), "the test of the radius")
        lengthening = -np.linalg.eigvalsh(matrices + matrices.mT)[:, 0].min() / 2
        largest = float(np.linalg.norm(matrices, axis=(1, 2)).max())
        push = float(np.linalg.norm(offsets, axis=1).max())
        return largest, push, max(0.0, float(lengthening))

    def reach(self, total: float, squares: float) -> float:
        """Return a bound on ‖z‖ in every run, given bounds on Σα and Σα²."""
        if not self.update.first_order:
            return math.inf
        largest, push, lengthening = self._extremes
        second_order = largest * squares if self._linear.extragradient else 0.0
        length = np.linalg.norm(self._linear.origin) + push * (total + second_order)
        growth = lengthening * total + largest * (largest * squares / 2 + second_order)
        return float(length * np.exp(min(growth, 600)))
