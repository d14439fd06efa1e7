"""Policy evaluation: a learner estimates the target policy's value from the behaviour's samples."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from jaxgtd.errors import Unavailable, is_ours
from jaxgtd.experiments import differentiated, stated
from jaxgtd.experiments.base import Algorithm, FixedPoints, Task, Timescales
from jaxgtd.experiments.linear_values import LinearValues
from jaxgtd.experiments.program import Step
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.problems.saddle import Ball
from jaxgtd.theory import gtd_constants
from jaxgtd.theory.predictions.models import Model
from jaxgtd.theory.solutions.evaluation import solve_evaluation
from jaxgtd.theory.solutions.saddle import project
from jaxgtd.theory.work import Budget


class Evaluation(LinearValues):
    default_metrics = (("squared_error", "mspbe", "gap"), ("weights", "reward_per_step"))

    @classmethod
    def accepts(cls, task: Task, algorithm: Algorithm) -> bool:
        return True

    @cached_property
    def step(self) -> Step:
        sampling = replace(self.sampling, hold=0.0)
        return Step(self.source, sampling, self.traits.has_auxiliary, self.traits.folds_sums)

    def check(self) -> None:
        super().check()
        self.check_length(
            "[problem] initial_weights", getattr(self.problem, "initial_weights", None)
        )

    def fixed_points(self) -> FixedPoints:
        with self.solving():
            chain, target = self.chain(), (self.traits.trace_decay, self.traits.emphatic)
            return self.once(
                (chain, target), lambda: FixedPoints([solve_evaluation(chain, *target)], chain)
            )

    def linearisation(self, timescales: Timescales, budget: Budget, differentiate: bool) -> Model:
        traits = self.traits
        if traits.emphatic:
            raise Unavailable("with emphasis an update depends on all the samples before it.")
        if traits.states_theory and traits.optimizer is None:
            model = stated.model(self, timescales, budget)
        else:
            model = differentiated.evaluation_model(self, budget, differentiate)
        # A built-in's quadrature is exact to rounding. A user's may give the limit alone.
        if not (isinstance(self.problem, FiniteProblem) or is_ours(self.problem)):
            model.withhold_curve("a discretised problem gives only the limit.")
        return model

    def gap_constants(self) -> Any:
        method, radius = self.traits.published_as, self.traits.radius
        if method not in ("gtd", "gtd2"):
            return super().gap_constants()
        if not isinstance(self.problem, FiniteProblem):
            raise Unavailable("its constants need every sample, so a finite problem.")
        if radius is None:
            raise Unavailable("Assumption 1 needs bounded weights: set the algorithm's radius.")
        solution = self.solution
        if solution.free_count:
            raise Unavailable("Assumption 3 needs A and C non-singular, but A is singular.")
        game = self.game("gap", solution)
        gtd_constants.check_start(self.initial_weights, project(self.initial_weights, Ball(radius)))

        def compute() -> tuple[Any, dict[str, float]]:
            found = gtd_constants.gtd_constants(self.chain(), solution, radius, method == "gtd2")
            printed = gtd_constants.proposition_1(self.chain(), found.D, game.M)
            return found, {"proposition_1_L1": printed[0], "proposition_1_L2": printed[1]}

        return self.once(("wang", solution, radius, method), compute)
