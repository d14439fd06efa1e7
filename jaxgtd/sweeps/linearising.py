"""A linear learner on a finite problem: its sample matrices, and the moments that they move."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from jaxgtd.algorithms import BUILT_IN, TD, TDC, TDRC
from jaxgtd.errors import InputError, Unavailable, users_code
from jaxgtd.kernels import Transition
from jaxgtd.problems.arrays import Floats, Ints
from jaxgtd.sweeps.cells import Cell
from jaxgtd.sweeps.exact import Limits
from jaxgtd.sweeps.models import FixedPointModel, long_run, pay, visible
from jaxgtd.theory.floors import Settled, settle, stable_step
from jaxgtd.theory.moments import MOST_MOMENTS, ByPlace, Process
from jaxgtd.theory.solution import RANK_TOLERANCE, Solution
from jaxgtd.theory.streams import Stream, covariance_cost, edge_stream
from jaxgtd.theory.work import CALL, PRODUCT, Budget


def mean_matrices(learner: Any, solution: Solution) -> tuple[Floats, Floats]:
    """Return a built-in learner's mean matrix, and the map from TD's noise ρδφ to its own.

    These spare a large problem a call of `sample_matrices` for each edge.
    """
    a, c, identity = solution.A, solution.C, np.eye(len(solution.A))
    if isinstance(learner, TD):
        return a, identity
    corrected, ratio = isinstance(learner, TDC | TDRC), learner.step_ratio
    first = [a, c - a.T] if corrected else [0 * a, -a.T]
    matrix = np.block([first, [ratio * a, ratio * learner.auxiliary_matrix(c)]])
    return matrix, np.vstack([corrected * identity, ratio * identity])


class LinearModel(FixedPointModel):
    """A learner that states its sample matrices, on a finite problem."""

    def __init__(self, cell: Cell, learner: Any, limits: Limits, budget: Budget) -> None:
        self.cell, self.learner, self.chain, self.budget = cell, learner, limits.chain, budget
        self.problem, solution = limits.chain.problem, limits.solutions[0]
        self.extragradient = bool(getattr(learner, "extragradient", False))
        self.lift: Floats | None = None
        self._settled: dict[float, Settled | None] = {}
        self._stable = 0.0  # the largest constant step known to be stable
        if type(learner) in BUILT_IN.values():
            matrix, self.lift = mean_matrices(learner, solution)
            self.limit = np.pad(solution.fixed_point, (0, len(matrix) - cell.features))
            values, edges = self.problem.features @ solution.fixed_point, self.problem.edges
            errors = edges.reward + self.problem.edge_discounts * values[edges.next_state]
            self.errors = self.problem.edge_ratios * (errors - values[edges.state])
            noisy = visible(self.errors[self.chain.edge_law > 0], values, edges.reward)
            super().__init__(matrix, (self.lift @ solution.C).T, solution, noisy, budget)
            return
        stream, matrices, offsets = self._samples
        matrix, offset = np.tensordot(stream.law, matrices, 1), stream.law @ offsets
        self.limit = np.linalg.lstsq(matrix, offset, rcond=RANK_TOLERANCE)[0]
        seen = stream.law > 0
        noisy = visible((offsets - matrices @ self.limit)[seen], offsets, matrices @ self.limit)
        super().__init__(matrix, np.vstack([offsets[seen], self.limit]), solution, noisy, budget)
        miss = float(solution.squared_error(self.limit[: cell.features]))
        self.miss = miss if miss > 1e-14 * (self.limit @ self.limit) else 0.0

    @cached_property
    def _edges(self) -> tuple[Stream, Ints]:
        return edge_stream(self.chain, self.cell.sampling.independent, self.cell.sampling.hold)

    @cached_property
    def _samples(self) -> tuple[Stream, Floats, Floats]:
        """The stream of distinct samples, with each one's Â and b̂."""
        problem, count = self.problem, self.problem.edges.state.size
        size = self.cell.features * (1 if isinstance(self.learner, TD) else 2)
        # The matrices are kept, so their price is high enough to bound the memory too.
        cost = 600 * CALL + count * (40 * CALL + 500 * size**2 + 15 * PRODUCT * size**3)
        pay(self.budget, cost, count * size**2, "a matrix for each sample")
        edges, (stream, kept) = problem.edges, self._edges
        columns = edges.state, edges.next_state, edges.reward, problem.edge_ratios
        stream, first = stream.merged(np.column_stack(columns)[kept])
        name = f"{type(self.learner).__name__}.sample_matrices"
        with users_code(name):
            pairs = [self.learner.sample_matrices(self._transition(edge)) for edge in kept[first]]
            matrices, offsets = (np.array(part, float) for part in zip(*pairs, strict=True))
        size = offsets.shape[-1]
        if offsets.ndim != 2 or matrices.shape[1:] != (size, size) or size < self.cell.features:
            raise InputError(
                f"{name} returned shapes {list(matrices.shape[1:])} and {list(offsets.shape[1:])}, "
                f"but they must be [n, n] and [n], with n at least {self.cell.features}."
            )
        if not (np.isfinite(matrices).all() and np.isfinite(offsets).all()):
            raise InputError(f"{name} returned NaN or an infinity.")
        return stream, matrices, offsets

    def _transition(self, edge: int) -> Transition:
        problem, edges = self.problem, self.problem.edges
        features: Any = problem.features
        return Transition(
            features[edges.state[edge]],
            edges.reward[edge],
            problem.edge_discounts[edge],
            features[edges.next_state[edge]],
            problem.edge_ratios[edge],
        )

    @cached_property
    def _recurring(self) -> tuple[Stream, Floats, Floats]:
        """The samples that recur for ever, with each one's Â and its ε at the limit."""
        stream, matrices, offsets = self._samples
        kept = np.flatnonzero(stream.law)
        return stream.only(kept), matrices[kept], (offsets - matrices @ self.limit)[kept]

    def _covariance(self) -> Floats:
        problem = self.problem
        nodes = 1 if self.cell.sampling.independent else problem.states
        count, size = problem.edges.state.size, self.cell.features
        cost = covariance_cost(count, nodes, size)
        pay(self.budget, cost, count * size, "the noise's covariance")
        if self.lift is None:
            return long_run(self._recurring[0], self._recurring[2])
        stream, edge = self._edges
        kept = np.flatnonzero(stream.law)
        noise = self.errors[edge[kept], None] * problem.features[problem.edges.state[edge[kept]]]
        return self.lift @ long_run(stream.only(kept), noise) @ self.lift.T

    @cached_property
    def _pull(self) -> Floats:
        sampling = self.cell.sampling
        if sampling.independent and not sampling.hold and not self.extragradient:
            return np.zeros(len(self.matrix))
        stream, matrices, noise = self._recurring
        cost = covariance_cost(len(noise), stream.nodes, noise.shape[1])
        self.budget.spend(cost, "the bias of an average")
        own = stream.law[:, None] * noise
        pull = -np.einsum("iab,ib->a", matrices, stream.echoes(noise) + self.extragradient * own)
        kept = visible(self.inverse @ (pull @ self.basis), self.inverse @ self.basis.T @ own.T)
        return pull @ self.basis * kept

    def pull(self) -> Floats:
        return self._pull

    @property
    def origin(self) -> Floats:
        return np.pad(self.cell.initial_weights, (0, self.limit.size - self.cell.features))

    def start(self) -> Floats:
        if self.cell.algorithm.radius is not None:
            raise Unavailable("the start weighs on this average, and projection changes how much.")
        return (self.origin - self.limit) @ self.basis

    def _process(self, stream: Stream, matrices: Floats, noise: Floats, centre: Floats) -> Process:
        start = self.origin - centre
        return Process.of(stream, matrices, noise, start, self.directions, self.extragradient)

    @cached_property
    def process(self) -> Process:
        """A whole run, measured from θ* even if the learner tends elsewhere."""
        stream, matrices, offsets = self._samples
        centre = np.concatenate([self.solution.fixed_point, self.limit[self.cell.features :]])
        return self._process(stream, matrices, offsets - matrices @ centre, centre)

    @cached_property
    def _stationary_step(self) -> ByPlace:
        """The step of the moments, once transient states are left behind."""
        places = 1 if self.cell.sampling.independent else self.chain.recurrent.size
        if places * self.measured**2 > 2 * MOST_MOMENTS:
            raise Unavailable("there are too many moments.")
        return ByPlace(self._process(*self._recurring, self.limit))

    def settled(self, size: float) -> Settled | None:
        """Return the limits under a constant step, or None if it is unstable in mean square."""
        if size not in self._settled:
            self._settled[size] = settle(self._stationary_step, size, self.budget)
        return self._settled[size]

    def is_stable(self, size: float) -> bool:
        """A step below one that is stable in mean square is taken to be so, untested."""
        if size > self._stable and self.settled(size) is not None:
            self._stable = size
        return size <= self._stable

    def stable_step(self, unstable: float) -> float:
        if not self._stable:
            self._stable = stable_step(self._stationary_step, unstable, self.budget)
        return self._stable

    def release(self) -> None:
        vars(self).pop("_stationary_step", None)

    @cached_property
    def _growth(self) -> tuple[float, float, float]:
        """The largest ‖Â‖, ‖b̂‖, and rate at which −Â can lengthen a vector."""
        _, matrices, offsets = self._samples
        self.budget.spend(len(offsets) * (CALL + 100 * matrices[0].size), "the test of the radius")
        lengthening = -np.linalg.eigvalsh(matrices + matrices.mT)[:, 0].min() / 2
        norms = (
            np.linalg.norm(rows.reshape(len(rows), -1), axis=1) for rows in (matrices, offsets)
        )
        largest, push = (float(each.max()) for each in norms)
        return largest, push, max(0.0, float(lengthening))

    def reach(self, total: float, squares: float) -> float:
        """Return a bound on ‖z‖ in every run, given bounds on Σα and Σα²."""
        largest, push, lengthening = self._growth
        length = np.linalg.norm(self.origin) + push * (
            total + self.extragradient * largest * squares
        )
        growth = lengthening * total + (0.5 + self.extragradient) * largest**2 * squares
        return float(length * np.exp(min(growth, 600)))


def with_ratio(learner: Any, ratio: float | None) -> Any:
    """Return the learner with its second schedule restated as a multiple of the first."""
    if ratio is None:
        return learner
    return dataclasses.replace(learner, second_step_size=None, step_ratio=ratio)
