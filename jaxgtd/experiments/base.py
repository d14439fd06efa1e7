"""What every kind of experiment knows: its step, its exact solution, its metrics and its theory.

An experiment is a cell without its step sizes, its length and its root seed. Each method that gives
an exact answer raises `Unavailable`, with the reason, where there is none.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array

from jaxgtd.algorithms import StepSize
from jaxgtd.algorithms.protocols import Traits
from jaxgtd.engines import jax_state
from jaxgtd.errors import InputError, Unavailable, is_ours
from jaxgtd.experiments.program import Step
from jaxgtd.samplers.source import Sampling
from jaxgtd.theory.chains.chain import Chain
from jaxgtd.theory.chains.mixing import Mixing
from jaxgtd.theory.predictions.models import Model
from jaxgtd.theory.schedules import Steps
from jaxgtd.theory.solutions.control import Root
from jaxgtd.theory.solutions.solution import FixedPoint
from jaxgtd.theory.work import Budget
from jaxgtd.typing import Floats

AVERAGES = ("none", "weighted", "uniform", "tail")
DISTANCES = ("squared_error", "max_error")  # the errors that need nothing but θ*


class Shared:
    """The answers that a sweep's experiments have in common, each computed once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}
        self.flags = jax_state.flags()  # as they were where the sweep was asked for

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            try:
                self._known[key] = compute()
            except Unavailable as reason:
                self._known[key] = reason
        if isinstance(self._known[key], Unavailable):
            raise Unavailable(str(self._known[key]))
        return self._known[key]


def optional(answer: Callable[[], Any], otherwise: Any = None) -> Any:
    """Return an exact answer, or `otherwise` where there is none."""
    try:
        return answer()
    except Unavailable:
        return otherwise


@dataclass(frozen=True, eq=False)
class Algorithm:
    """A learner or a recursion, with the settings that every one has."""

    learner: Any
    section: str  # "algorithm" or "recursion"
    traits: Traits
    average: str = "none"
    initial_weights: Floats | None = None
    given: frozenset[str] = frozenset()  # the settings that the sweep states

    @property
    def name(self) -> str:
        return type(self.learner).__name__

    @property
    def schedules(self) -> dict[str, StepSize]:
        """The fields that hold a step size of their own."""
        own = {f.name: getattr(self.learner, f.name) for f in dataclasses.fields(self.learner)}
        return {name: value for name, value in own.items() if isinstance(value, StepSize)}

    @property
    def changing_fields(self) -> list[str]:
        """The fields that follow a schedule, but for the second step size, which theory knows."""
        return [name for name in self.schedules if name != "second_step_size"]

    def for_horizon(self, steps: int) -> "Algorithm":
        """Return the algorithm with the horizon's factor moved into its own schedules."""
        tuned = {k: v.for_horizon(steps) for k, v in self.schedules.items() if v.horizon_power}
        if not tuned:
            return self
        second = tuned.get("second_step_size", self.traits.second_step_size)
        traits = dataclasses.replace(self.traits, second_step_size=second)
        return dataclasses.replace(
            self, learner=dataclasses.replace(self.learner, **tuned), traits=traits
        )


@dataclass(frozen=True, eq=False)
class Task:
    """A problem, with the θ* that the user gives for it, if any."""

    problem: Any  # None for a recursion that needs none
    fixed_point: Floats | None = None
    section: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class FixedPoints:
    """Where the runs may end up. Only control has more than one solution."""

    solutions: Sequence[Any]
    chain: Chain  # of the first solution
    roots: Sequence[Root] = ()  # in control, every root that was found, those of `solutions` first
    crowded: bool = False  # whether more are likely


class Timescales(NamedTuple):
    """How a cell's steps fall, and those of a second weight vector with a schedule of its own."""

    first: Steps
    second: Steps | None = None

    @property
    def key(self) -> Hashable:
        """All of it that a linearisation depends on."""
        if self.second is None:
            return None
        same = self.first[1:] == self.second[1:]
        return self.second.scale / self.first.scale if same else self


@dataclass(frozen=True, eq=False)
class Experiment:
    """A kind of experiment overrides `accepts`, `features` and `step`, and what else it knows."""

    task: Task
    sampling: Sampling
    algorithm: Algorithm
    dtype: str
    shared: Shared
    dense: bool = False  # keep features dense, as folders of format 1 did

    # The errors that are measured by default, and what is measured where none of them is known.
    default_metrics: ClassVar[tuple[tuple[str, ...], ...]] = (("squared_error",), ("weights",))
    samples_are_states: ClassVar[bool] = False  # and not edges

    @classmethod
    def accepts(cls, task: Task, algorithm: Algorithm) -> bool:
        raise NotImplementedError

    @property
    def problem(self) -> Any:
        return self.task.problem

    @property
    def learner(self) -> Any:
        return self.algorithm.learner

    @property
    def traits(self) -> Traits:
        return self.algorithm.traits

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        return self.shared.once(key, compute)

    def precision(self) -> Any:
        """Return the context in which to trace the step, on any thread."""
        return jax_state.with_flags(self.shared.flags, self.dtype == "float64")

    # The simulation.

    @property
    def features(self) -> int:
        """How many numbers the estimate has."""
        raise NotImplementedError

    @property
    def weight_labels(self) -> dict[str, list[int]]:
        """The state or the action that each weight belongs to, where it has one."""
        return {}

    @property
    def step(self) -> Step:
        raise NotImplementedError

    @property
    def has_sparse_features(self) -> bool:
        """Whether the problem's features are sparse, even if the learner takes dense ones."""
        return False

    @property
    def cuts_traces(self) -> bool:
        """Whether an episode can end with a discount that would carry a trace into the next."""
        return False

    @property
    def reads_step_size(self) -> bool:
        return self.traits.has_step_size

    @property
    def initial_weights(self) -> Floats:
        """The algorithm's, or else the problem's own if they fit, or else zeros."""
        if self.algorithm.initial_weights is not None:
            return self.algorithm.initial_weights
        own = getattr(self.problem, "initial_weights", None)
        fits = own is not None and len(own) == self.features
        return np.asarray(own, float) if fits else np.broadcast_to(0.0, self.features)

    def check(self) -> None:
        """Refuse parts that do not fit together."""
        self.check_length("[algorithm] initial_weights", self.algorithm.initial_weights)
        self.check_length("[problem] fixed_point", self.task.fixed_point)

    def check_length(self, name: str, vector: Any) -> None:
        if vector is not None and len(vector) != self.features:
            raise InputError(
                f"{name} has {len(vector)} entries, but there are {self.features} features."
            )

    def check_rewards(self, by_episode: bool) -> None:
        raise Unavailable("there are no rewards here.")

    # Exact answers.

    def chain(self) -> Chain:
        """Return the chain that the samples follow in the long run."""
        raise Unavailable("there is no chain of samples.")

    def fixed_points(self) -> FixedPoints:
        raise Unavailable(f"{self.algorithm.name} has no exact solution.")

    @cached_property
    def given_fixed_point(self) -> FixedPoint | None:
        """The θ* that the user states, from which distances are then measured."""
        if (given := self.task.fixed_point) is None:
            return None
        return self.once(("given", self.task), lambda: FixedPoint(given, given))

    def references(self, error: str) -> Sequence[Any]:
        if error in DISTANCES and self.given_fixed_point is not None:
            return [self.given_fixed_point]
        return self.fixed_points().solutions

    def game(self, error: str, solution: Any) -> Any:
        raise Unavailable(f"{self.algorithm.name} has no second weight vector.")

    def own_metric(self, name: str) -> Callable[[Array], Array]:
        if is_ours(method := getattr(self.learner, name, None)) or not callable(method):
            raise Unavailable(f"{self.algorithm.name} has no method {name}.")
        return method

    def metric_solution(self) -> Any:
        return optional(lambda: self.fixed_points().solutions[0], self.given_fixed_point)

    def mixing(self, sampling: Sampling | None = None) -> Mixing:
        """Return the mixing of the fresh samples, before any replay; in control, at the limit."""
        sampling, chain = sampling or self.sampling, self.chain()
        if sampling.kind not in ("markov", "iid"):
            raise Unavailable(f"the mixing of {sampling.kind} samples is not known.")
        settings = sampling.independent, sampling.hold, self.samples_are_states
        return self.once(("mixing", chain, settings), lambda: Mixing(chain, *settings))

    def notes(self) -> list[str]:
        """Return what the user should know before the run."""
        return []

    def relative_update(self) -> float:
        """Return the size of an update at the fixed point, for each unit of step and of ‖θ*‖."""
        return 0.5

    @property
    def solved_as(self) -> Hashable:
        """Equal for experiments on one problem whose `answers` are the same."""
        return optional(self.fixed_points)

    def answers(self, last_step_size: Callable[[], float]) -> dict[str, Callable[[], Any]]:
        """Return how to compute each entry of `jaxgtd.solve`."""
        return {
            "stationary": lambda: self.chain().stationary,
            "fixed_point": lambda: self.fixed_points().solutions[0].fixed_point,
        }

    # Predictions and bounds.

    def linearisation(self, timescales: Timescales, budget: Budget, differentiate: bool) -> Model:
        """Return the update near its limit: as stated, or else by autodiff if that is allowed."""
        raise Unavailable(f"nothing is predicted of {self.algorithm.name}.")

    def clearance(self, limit: Floats) -> float:
        """Return how far the limit lies from where a projection would act."""
        return np.inf

    def gap_constants(self) -> Any:
        """Return the constants of Wang et al. (2017), if their assumptions hold."""
        raise Unavailable(f"it is for gtd, gtd2 and gda, not {self.algorithm.name}.")

    def sarsa_assumptions(self) -> Any:
        """Return the assumptions of Zou, Xu and Liang (2019), at the first fixed point."""
        raise Unavailable(f"it is about SARSA, not {self.algorithm.name}.")
