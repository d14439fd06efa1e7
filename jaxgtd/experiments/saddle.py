"""Saddle problems: a learner seeks min over x of max over y, from samples of the objective."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxgtd.errors import Unavailable, is_ours, users_code
from jaxgtd.experiments import differentiated
from jaxgtd.experiments.base import DISTANCES, Algorithm, Experiment, FixedPoints, Task, Timescales
from jaxgtd.experiments.program import Step
from jaxgtd.problems.saddle import Ball, Domain, SaddleProblem
from jaxgtd.samplers.saddle import SaddleSample
from jaxgtd.samplers.source import behaviour_chain
from jaxgtd.theory import gtd_constants
from jaxgtd.theory.chains.chain import Chain
from jaxgtd.theory.predictions.models import Model, above_rounding, saddle_model
from jaxgtd.theory.solutions.saddle import SaddleSolution
from jaxgtd.theory.work import Budget
from jaxgtd.typing import Floats


def _depth(point: Floats, domain: Domain) -> float:
    if domain is None:
        return np.inf
    if isinstance(domain, Ball):
        return float(domain.radius - np.linalg.norm(point))
    return float(np.minimum(point - domain.low, domain.high - point).min())


class Saddle(Experiment):
    default_metrics = (("gap", "squared_error"), ("weights",))
    samples_are_states = True

    @classmethod
    def accepts(cls, task: Task, algorithm: Algorithm) -> bool:
        return isinstance(task.problem, SaddleProblem)

    @property
    def features(self) -> int:
        return self.problem.x_size + self.problem.y_size

    @cached_property
    def step(self) -> Step:
        source = self.sampling.source(self.problem, self.dtype)
        return Step(source, replace(self.sampling, hold=0.0), folds_sums=self.traits.folds_sums)

    def check_rewards(self, by_episode: bool) -> None:
        raise Unavailable("a saddle problem has no rewards.")

    def chain(self) -> Chain:
        return self.once(("chain", id(self.problem)), lambda: behaviour_chain(self.problem))

    def _objective(self) -> Any:
        return users_code("the objective", not is_ours(self.problem.objective))

    def fixed_points(self) -> FixedPoints:
        chain = self.chain()
        with self._objective():
            return self.once(
                chain, lambda: FixedPoints([SaddleSolution(self.problem, chain.stationary)], chain)
            )

    def references(self, error: str) -> Sequence[Any]:
        if error not in (*DISTANCES, "gap"):
            raise Unavailable(
                "a saddle problem has only gap, squared_error, max_error and weights."
            )
        found = super().references(error)
        getattr(found[0], error)(np.zeros((1, self.features)))  # finds out now if it is unavailable
        return found

    def game(self, error: str, solution: SaddleSolution) -> SaddleSolution:
        return solution

    def notes(self) -> list[str]:
        return list(self.problem.notes)

    def linearisation(self, timescales: Timescales, budget: Budget, differentiate: bool) -> Model:
        problem, chain, solution = self.problem, self.chain(), self.fixed_points().solutions[0]
        limit, sampling = solution.fixed_point, (self.sampling.independent, self.sampling.hold)
        self.clearance(limit)
        rows = jax.tree.map(lambda leaf: leaf[chain.recurrent], problem.samples)
        samples = SaddleSample(rows, (None, None), problem.objective, problem.x_size)
        if self.traits.published_as == "gda":
            with jax.enable_x64(True), self._objective():
                updates = np.asarray(
                    jax.jit(jax.vmap(SaddleSample.direction, (0, None)))(samples, limit)
                )
            matrix = -solution.signs[:, None] * solution.hessian
            return saddle_model(matrix, limit, updates, chain, *sampling, budget)
        distribution = chain.stationary[chain.recurrent]
        derivatives = differentiated.Derivatives(self, distribution.size, budget, differentiate)
        state_limit, found = differentiated.fixed_samples(derivatives, samples, distribution, limit)
        if state_limit.size > limit.size or above_rounding(state_limit - limit, 1e3 * limit):
            raise Unavailable("the learner keeps more than x and y, or tends to another point.")
        model = saddle_model(found.matrix, limit, found.updates, chain, *sampling, budget)
        found.describe(model)
        model.unbiased &= model.first_order and found.is_affine
        return model

    def clearance(self, limit: Floats) -> float:
        problem = self.problem
        x, y = np.split(limit, [problem.x_size])
        depth = min(_depth(x, problem.x_domain), _depth(y, problem.y_domain))
        if depth <= 1e-9 * np.linalg.norm(limit):
            raise Unavailable("the projection is active at the limit, on a domain's edge.")
        return depth

    def gap_constants(self) -> Any:
        if self.traits.published_as != "gda":
            return super().gap_constants()
        solution = self.fixed_points().solutions[0]
        with self._objective():
            found = self.once(("wang", solution), lambda: gtd_constants.saddle_constants(solution))
        gtd_constants.check_start(self.initial_weights, solution.projected(self.initial_weights))
        return found, {}
