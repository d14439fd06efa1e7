"""What policy evaluation and control share: a learner of linear values, in an MDP."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgtd import limits
from jaxgtd.algorithms.traces import holds_trace
from jaxgtd.engines.dependence import degree_in
from jaxgtd.errors import InputError, Unavailable, is_ours, located, users_code
from jaxgtd.experiments.base import Experiment, optional
from jaxgtd.experiments.randomness import OWN_NOISE, draws_own_noise
from jaxgtd.kernels import SparseFeatures
from jaxgtd.kernels.parameters import split
from jaxgtd.problems.finite import FiniteProblem, finite_problem
from jaxgtd.samplers.base import Source
from jaxgtd.samplers.continuous import ContinuousDynamics
from jaxgtd.samplers.source import behaviour_chain
from jaxgtd.theory.chains.chain import Chain
from jaxgtd.theory.solutions.solution import NO_FIXED_POINT, Game, Solution, squared_norms
from jaxgtd.typing import Floats
from jaxgtd.values import count

# Up to this many one-hot features, selecting among all the weights is as fast as indexing them.
_FEW_FEATURES = 16


class LinearValues(Experiment):
    controls: ClassVar[bool] = False

    def _environment_features(self) -> Any:
        problem = self.problem
        dynamics = ContinuousDynamics(problem, "float32", sparse=True)
        describe = dynamics.action_features if self.controls else dynamics.features
        with users_code(type(problem).__name__, not is_ours(problem)), jax.enable_x64(False):
            found = jax.eval_shape(
                lambda words: describe(dynamics.reset(words)), np.zeros(2, np.uint32)
            )
        if found.shape[:-1] != ((problem.actions,) if self.controls else ()) or not found.shape:
            wanted = "[actions, d]" if self.controls else "[d]"
            raise InputError(f"the features have shape {list(found.shape)}, but must be {wanted}.")
        return found

    @cached_property
    def _feature_form(self) -> tuple[int, bool]:
        """How many features there are, and whether they are sparse."""
        problem = self.problem
        if isinstance(problem, FiniteProblem):
            size = problem.feature_count(self.controls)
            return size, problem.is_tabular(self.controls) and size > _FEW_FEATURES
        found = self.once(("features", self.task, self.controls), self._environment_features)
        return found.shape[-1], isinstance(found, SparseFeatures)

    @property
    def features(self) -> int:
        return self._feature_form[0]

    @property
    def has_sparse_features(self) -> bool:
        return self._feature_form[1] and not self.dense

    @property
    def source(self) -> Source:
        sparse = self.has_sparse_features and self.traits.takes_sparse_features
        return self.sampling.source(self.problem, self.dtype, self.controls, sparse)

    @property
    def cuts_traces(self) -> bool:
        return self.traits.keeps_trace and bool(getattr(self.problem, "time_limit", 0))

    def check(self) -> None:
        name = self.algorithm.name
        if self.traits.solves_saddles:
            raise InputError(f"{name} does not suit this problem: it is for saddle problems.")
        if self.traits.keeps_trace:
            self.check_unbroken("keeps a trace")
        if self.cuts_traces:
            with users_code(f"{name}.init", not is_ours(self.learner)):
                state = jax.eval_shape(lambda: self.learner.init(jnp.zeros(self.features)))
            if not holds_trace(state):
                raise InputError(
                    f"{name}'s trace would run on past the problem's time_limit, which only a "
                    "built-in learner's can be cut at. Remove one."
                )
        with located("[problem]"):
            most = limits.SPARSE_FEATURES if self._feature_form[1] else limits.FEATURES
            count("the number of features", self.features, most=most)
            if self.features > limits.FEATURES and not self.source.sparse:
                raise InputError(
                    f"its {self.features:,} features are over the limit of {limits.FEATURES:,} for "
                    f"{name}, which takes them dense. A built-in learner takes them sparse unless "
                    "it has a trace, an optimizer or a period; your own needs "
                    "takes_sparse_features."
                )
        super().check()

    def check_unbroken(self, need: str) -> None:
        if broken := self.sampling.breaks_trajectory:
            raise InputError(
                f"[sampler] {broken} breaks the trajectory, but {self.algorithm.name} {need}. "
                "To slow its mixing, use the problem's laziness."
            )

    def check_rewards(self, by_episode: bool) -> None:
        if not by_episode:
            return
        if not (getattr(self.problem, "episodic", True) or getattr(self.problem, "time_limit", 0)):
            raise Unavailable("no episode of this problem ends.")
        if broken := self.sampling.breaks_trajectory:
            raise Unavailable(f"[sampler] {broken} breaks episodes up.")

    def finite(self) -> FiniteProblem:
        """Return the problem itself, or the quadrature of a continuous one."""
        problem = self.problem
        if isinstance(problem, FiniteProblem):
            return problem
        if not hasattr(problem, "discretise"):
            raise Unavailable(f"{type(problem).__name__} has no exact solution.")

        def discretised() -> FiniteProblem:
            with users_code("discretise", not is_ours(problem)):
                found = problem.discretise()
                return found if isinstance(found, FiniteProblem) else finite_problem(**found)

        return self.once(("finite", id(problem)), discretised)

    def chain(self) -> Chain:
        return self.once(("chain", id(self.problem)), lambda: behaviour_chain(self.finite()))

    @contextmanager
    def solving(self) -> Iterator[None]:
        """Name the problem's file in a fault that shows only when it is solved."""
        try:
            yield
        except Unavailable:
            raise
        except InputError:
            with located(self.task.section.get("file", "[problem]")):
                raise

    @property
    def solution(self) -> Solution:
        return self.fixed_points().solutions[0]

    def solvable(self) -> Solution:
        """Return the solution, if it has a fixed point."""
        if self.solution.doubt == NO_FIXED_POINT:
            raise Unavailable(NO_FIXED_POINT)
        return self.solution

    def references(self, error: str) -> Sequence[Any]:
        found = super().references(error)
        if error == "value_error" and np.isnan(found[0].values[found[0].stationary > 0]).any():
            raise Unavailable(
                "with discount 1 the target's episodes may never end, so it has no value."
            )
        return found

    def game(self, error: str, solution: Solution) -> Game:
        name, traits = self.algorithm.name, self.traits
        if not traits.has_auxiliary_matrix:
            return super().game(error, solution)
        if error == "gap" and not traits.seeks_saddle_point:
            raise Unavailable(f"{name} does not seek a saddle point.")
        if error == "gap" and traits.radius is None:
            raise Unavailable("it is infinite without a ball: set the algorithm's radius.")
        if self.features > limits.FEATURES:
            raise Unavailable(f"it needs a dense matrix, so at most {limits.FEATURES:,} features.")

        def game() -> Game:
            with users_code(f"{name}.auxiliary_matrix", not is_ours(self.learner)):
                return Game(solution, self.learner.auxiliary_matrix(solution.C), traits.radius)

        return self.once(("game", solution, id(self.learner)), game)

    def notes(self) -> list[str]:
        notes = list(getattr(self.problem, "notes", ()))
        if not is_ours(self.learner) and self.once(
            ("own noise", split(self.learner)[1]),
            lambda: draws_own_noise(self.learner, self.features),
        ):
            notes.append(f"{self.algorithm.name} {OWN_NOISE}")
        if self._optimizer_keeps_weights():
            notes.append(
                "the optimizer keeps weights of its own, so multiplying its moves by the step size "
                "is not the same as setting its learning rate. Set that rate, and a step size of 1."
            )
        if hint := getattr(self.problem, "terminal_hint", ""):
            notes.append(
                f"a run that reaches state {self.problem.absorbing[0]} stays there for ever, and "
                f"the errors count only the states that go on being visited.{hint}"
            )
        if (found := optional(self.fixed_points)) is None:
            return notes
        notes += [solution.doubt for solution in found.solutions if solution.doubt]
        passing = np.setdiff1d(found.chain.reachable, found.chain.recurrent)
        if passing.size and not hint and self._ignores_weights_of(passing):
            notes.append(
                f"runs leave {passing.size:,} of the states for good, such as state {passing[0]}, "
                "so their weights are not learnt and the errors leave them out. If episodes end, "
                "list the last states under `terminal`."
            )
        norm = min(math.hypot(*solution.fixed_point) for solution in found.solutions)
        if (radius := self.traits.radius) is not None and norm > radius:
            notes.append(
                f"the fixed point has norm {norm:.3g}, outside the ball of radius {radius:g}, so "
                "the error cannot vanish."
            )
        return notes

    def _optimizer_keeps_weights(self) -> bool:
        if not isinstance(optimizer := self.traits.optimizer, optax.GradientTransformation):
            return False

        def keeps() -> bool:
            with users_code("the optimizer"):
                start = jax.jit(optimizer.init).trace(np.zeros(self.features, np.float32))
            return degree_in(start.lojax.jaxpr, [True]) > 0

        return self.once(("keeps weights", optimizer), keeps)

    def _ignores_weights_of(self, states: np.ndarray) -> bool:
        problem = self.finite()
        if problem.is_tabular(self.controls):
            return True
        features = (problem.action_features if self.controls else problem.features)[states]
        return bool((np.abs(features @ self.solution.free_directions.T) > 1e-8).any())

    def looked_ahead(self, values: Floats) -> tuple[Floats, np.ndarray]:
        """Return the value that an update looks ahead to in each state, and each edge's own row."""
        return values, self.finite().edges.state

    def relative_update(self) -> float:
        if (solution := optional(self.solvable)) is None:
            return super().relative_update()

        def compute() -> float:
            chain = self.fixed_points().chain
            edges, values = chain.problem.edges, solution.predictions(solution.fixed_point)
            ahead, rows = self.looked_ahead(values)
            errors = (
                edges.reward + chain.problem.edge_discounts * ahead[edges.next_state] - values[rows]
            )
            update = chain.edge_distribution @ (errors**2 * solution.feature_squares()[rows])
            size = squared_norms(solution.fixed_point)
            return float(np.sqrt(update / size)) if size else np.inf

        return self.once(("update", solution), compute)

    def answers(self, last_step_size: Callable[[], float]) -> dict[str, Callable[[], Any]]:
        def matrix(name: str) -> Floats:
            if self.features > limits.FEATURES:
                raise Unavailable(f"it is given for at most {limits.FEATURES:,} features.")
            return getattr(self.solution, name)

        return {
            "stationary": lambda: self.chain().stationary,
            "values": lambda: self.solution.values,
            "fixed_point": lambda: self.solvable().fixed_point,
            "A": lambda: matrix("A"),
            "b": lambda: self.solution.b,
            "C": lambda: matrix("C"),
            "free_directions": lambda: self.solution.free_count,
        }

    def clearance(self, limit: Floats) -> float:
        if (radius := self.traits.radius) is None:
            return np.inf
        weights, rest = limit[: self.features], limit[self.features :]
        # Along the set of solutions the weights stay where they began.
        free = self.solution.free_directions
        weights = weights + free @ (self.initial_weights - weights) @ free
        norm = float(max(np.linalg.norm(weights), np.linalg.norm(rest)))
        if norm >= radius * (1 - 1e-9):
            raise Unavailable(
                f"the projection is active at the limit, whose norm is {norm:.3g}: the radius is "
                f"{radius:g}."
            )
        return radius - norm
