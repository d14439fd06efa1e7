"""Control: a learner of action values, which acts by its own policy or by a fixed behaviour."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxgtd.algorithms.control import BEHAVIOUR
from jaxgtd.errors import InputError, Unavailable, users_code
from jaxgtd.experiments import control_theory
from jaxgtd.experiments.base import DISTANCES, Algorithm, FixedPoints, Task, Timescales
from jaxgtd.experiments.linear_values import LinearValues
from jaxgtd.experiments.program import Context, Step, Stream
from jaxgtd.kernels.parameters import holds_foreign_code, split
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.samplers.acting import FIRST_GREEDY, Agent, act, acting_words, start_acting
from jaxgtd.samplers.base import Dynamics
from jaxgtd.theory.chains.chain import Chain
from jaxgtd.theory.predictions.models import Model, control_model
from jaxgtd.theory.solutions.control import ControlTheory, is_searchable
from jaxgtd.theory.solutions.tabular_control import TabularControl
from jaxgtd.theory.work import Budget
from jaxgtd.typing import Floats

_TRIED_STATES = 16


@dataclass(frozen=True)
class BehaviourStep(Step):
    """The fixed behaviour acts, so all the learner's settings share one trajectory."""

    bootstrap: str = "sampled"
    takes_allowed: bool = False

    def agent(self, run: Context, state: Any) -> Agent:
        return Agent(run.learner, state, self.bootstrap, self.takes_allowed)

    def update(
        self, run: Context, state: Any, actor: Any, sample: Any, step_size: Array
    ) -> tuple[Any, Any, Any]:
        transition = sample[0].transition(self.agent(run, state))
        return super().update(run, state, actor, (transition, sample[1]), step_size)


@dataclass(frozen=True)
class ActingStep(BehaviourStep):
    """The learner acts, so only the random words are shared."""

    def dynamics(self, tables: Any, stream: Stream) -> Dynamics:
        assert self.source is not None
        return self.source.dynamics(tables, stream.problem)

    def words(self, tables: Any, stream: Stream) -> int:
        return acting_words(self.dynamics(tables, stream))

    def start_shared(self, run: Context) -> None:
        return None

    def start(self, run: Context, weights: Array) -> tuple[Any, Any]:
        state, _ = super().start(run, weights)
        return state, start_acting(self.dynamics(*run[:2]), self.agent(run, state), run.start_words)

    def sample(self, run: Context, shared: None, words: Array, rewards: bool) -> tuple[None, Array]:
        return shared, words

    def update(
        self, run: Context, state: Any, actor: Any, sample: Any, step_size: Array
    ) -> tuple[Any, Any, Any]:
        actor, transition, ended = act(
            self.dynamics(*run[:2]), self.agent(run, state), actor, sample
        )
        return (
            run.learner.update(state, transition, step_size),
            actor,
            (transition.reward, ended),
        )


def check_probabilities(what: str, chances: object, actions: int) -> None:
    found = np.asarray(chances, float)
    if found.shape != (actions,):
        raise InputError(f"{what} must return {actions} probabilities, not {list(found.shape)}.")
    if not (found.min() >= 0 and abs(found.sum() - 1) < 1e-3):
        raise InputError(
            f"{what} must return probabilities that sum to 1, not {found.round(4).tolist()}."
        )


class Control(LinearValues):
    controls = True
    default_metrics = (("squared_error",), ("reward_per_step", "return_per_episode"))

    @classmethod
    def accepts(cls, task: Task, algorithm: Algorithm) -> bool:
        return algorithm.traits.acts

    @property
    def follows_behaviour(self) -> bool:
        return self.traits.policy == BEHAVIOUR

    @property
    def weight_labels(self) -> dict[str, list[int]]:
        problem = self.problem
        if not isinstance(problem, FiniteProblem) or problem.given_action_features is not None:
            return {}
        action, within = np.divmod(range(self.features), self.features // problem.actions)
        states = {"state": within.tolist()} if problem.is_tabular(control=True) else {}
        return {**states, "action": action.tolist()}

    @cached_property
    def step(self) -> Step:
        traits, source = self.traits, self.source
        # The two give the same runs. Dense folders of format 1 hold the state of the second.
        shares = self.follows_behaviour and (source.sparse or self.sampling.breaks_trajectory)
        return (BehaviourStep if shares else ActingStep)(
            source,
            dataclasses.replace(self.sampling, hold=0.0),
            traits.has_auxiliary,
            traits.folds_sums,
            FIRST_GREEDY
            if source.sparse and traits.published_as == "q_learning"
            else traits.bootstrap,
            traits.takes_allowed,
        )

    def check(self) -> None:
        if not self.follows_behaviour:
            self.check_unbroken('chooses its own actions, unless its policy is "behaviour"')
        super().check()
        if holds_foreign_code(split(self.learner)[1]) and not self.algorithm.changing_fields:
            self.once(("policy", self.algorithm, self.task), self._try_policy)

    def _try_policy(self) -> None:
        """Try a user's policy in a few states, so that a slip in it is named before any work."""
        step, weights = self.step, self.initial_weights
        source: Any = dataclasses.replace(self.source, independent=False)
        dynamics = source.dynamics(source.tables([self.problem], []), np.int32(0))

        def policy(point: Array, words: Array) -> Array:
            state, _ = Step.start(step, Context(None, None, self.learner), point)  # type: ignore[arg-type]
            here = dynamics.reset(words)
            return self.learner.act(state, dynamics.action_features(here), dynamics.behaviour(here))

        words = np.random.RandomState(0).randint(2**32, size=(_TRIED_STATES, 2), dtype=np.uint32)
        # At the usual start, zero, all actions have one value, which hides most slips.
        points = np.stack([weights, weights + np.linspace(-0.1, 0.1, weights.size)])
        with users_code("the policy"), self.precision():
            found = np.asarray(
                jax.jit(jax.vmap(jax.vmap(policy, (None, 0)), (0, None)))(points, words)
            )
        for chances in found.reshape(2 * _TRIED_STATES, *found.shape[2:]):
            check_probabilities("the policy", chances, self.problem.actions)

    def chain(self) -> Chain:
        if self.follows_behaviour:
            return super().chain()
        self.check_steady()
        return self.fixed_points().chain

    def check_steady(self) -> None:
        key = "steady", self.algorithm, self.problem.actions, self.features
        self.once(key, lambda: control_theory.check_steady(self))

    def references(self, error: str) -> Sequence[Any]:
        found = super().references(error)
        if error not in DISTANCES:  # the others weigh the states as the policy does
            self.check_steady()
        return found

    @property
    def _is_greedy(self) -> bool:
        return self.traits.bootstrap == "greedy"

    def theory(self) -> ControlTheory:
        """Return the mean update of SARSA or Q-learning under the learner's policy."""
        problem = self.finite()
        return self.once(
            ("theory", id(problem), self._policy_key),
            lambda: ControlTheory(problem, control_theory.policy_of(self), self._is_greedy),
        )

    @property
    def _policy_key(self) -> Any:
        """Equal for learners that are known to have the same mean update."""
        traits = self.traits
        if traits.policy not in control_theory.KNOWN_POLICIES or self.algorithm.changing_fields:
            return id(self.learner)
        settings = traits.inverse_temperature, traits.epsilon
        return traits.policy, settings, self._is_greedy, traits.has_auxiliary

    def _untaken(self) -> np.ndarray:
        """Return the allowed actions that a fixed behaviour never takes, yet a maximum looks at."""
        problem = self.finite()
        return (
            problem.allowed
            & (problem.behaviour == 0)
            & (self.follows_behaviour and self._is_greedy)
        )

    def _table(self) -> TabularControl:
        problem = self.finite()
        start = self.initial_weights.reshape(problem.actions, problem.states).T
        return TabularControl(problem, np.where(self._untaken(), start, np.nan))

    def _find_fixed_points(self) -> FixedPoints:
        problem = self.finite()
        if problem.is_tabular(control=True) and (self._is_greedy or not is_searchable(problem)):
            policy = control_theory.table_policy_of(self)
            try:
                self.check_steady()
            except Unavailable:
                if not self._is_greedy:
                    raise
                policy = lambda values: problem.uniform_policy  # noqa: E731 - Q* is any policy's
            root = self._table().root(policy, self._is_greedy)
            if self.follows_behaviour:  # it is the same chain, which is then solved only once
                self.once(("chain", id(self.problem)), lambda: root.chain)
            return FixedPoints([root.solution], root.chain, [root])
        theory = self.theory()
        if not theory.roots:
            raise Unavailable(
                "no fixed point was found; a policy that jumps, such as ε-greedy, may have none."
                + problem.terminal_hint
            )
        # A gradient correction can reach a root that the plain update runs away from.
        reached = [root for root in theory.roots if root.stable or self.traits.has_auxiliary]
        solutions = [root.solution for root in reached or theory.roots]
        return FixedPoints(solutions, theory.roots[0].chain, theory.roots, theory.crowded)

    def fixed_points(self) -> FixedPoints:
        with self.solving():
            start = self.initial_weights.tobytes() if self._untaken().any() else None
            key = "fixed points", id(self.finite()), self._policy_key, start
            return self.once(key, self._find_fixed_points)

    def notes(self) -> list[str]:
        notes = super().notes()
        if (
            isinstance(self.problem, FiniteProblem)
            and (untaken := np.argwhere(self._untaken())).size
        ):
            notes.append(
                f"the behaviour never takes action {untaken[0, 1]} in state {untaken[0, 0]}, so "
                "its value is never learnt, yet the maximum looks at it. If it is not available "
                "there, say so with `allowed`."
            )
        try:
            found = self.fixed_points()
        except Unavailable:
            return notes
        if len(found.solutions) > 1:
            notes.append(
                f"each run is measured against the nearest of {len(found.solutions)} fixed points."
            )
        if found.crowded:
            notes.append(
                "there are probably more fixed points than were found, so errors may be overstated."
            )
        if (
            not found.roots[0].stable
            and not self.traits.has_auxiliary
            and self.finite().discount < 1
        ):
            notes.append("no stable fixed point was found, so the error need not fall.")
        tabular = self._is_greedy and self.finite().is_tabular(control=True)
        if tabular and self._table().can_idle(
            self.solution.values.reshape(self.finite().states, -1)
        ):
            notes.append(
                "with discount 1 the best actions can put off an episode's end for ever, so there "
                "are higher fixed points too. Errors are from the least: start at or below it."
            )
        return notes

    def looked_ahead(self, values: Floats) -> tuple[Floats, np.ndarray]:
        problem, judged = self.finite(), self.fixed_points().roots[0].judged
        rows = problem.edges.state * problem.actions + problem.edges.action
        return (judged * values.reshape(judged.shape)).sum(axis=1), rows

    @property
    def solved_as(self) -> Any:
        return self.algorithm

    def answers(self, last_step_size: Callable[[], float]) -> dict[str, Callable[[], Any]]:
        def action_values() -> Floats:
            allowed = self.finite().allowed
            return np.where(allowed, self.solution.values.reshape(allowed.shape), -np.inf)

        def roots() -> list[dict[str, Any]]:
            return [
                {"weights": root.weights, "stable": root.stable, "contraction": root.contraction}
                for root in self.fixed_points().roots
            ]

        entries = super().answers(last_step_size) | {
            "values": lambda: self.looked_ahead(self.solution.values)[0],
            "action_values": action_values,
            "policy": lambda: self.chain().policy,
            "fixed_points": roots,
        }
        if self.traits.published_as == "sarsa":
            entries["assumptions"] = lambda: control_theory.sarsa_answers(self, last_step_size)
        return entries

    def linearisation(self, timescales: Timescales, budget: Budget, differentiate: bool) -> Model:
        if timescales.second is not None:
            raise Unavailable("a second schedule is not covered in control.")
        self.check_steady()
        control_theory.check_smooth(self)
        plain = self.traits.published_as and self.traits.optimizer is None
        if plain and not self.sampling.breaks_trajectory:
            model = control_model(self.fixed_points().roots[0], self.traits.bootstrap, budget)
        else:
            model = control_theory.differentiated_model(self, budget, differentiate)
        model.withhold_curve("a learner that chooses its actions is not linear.")
        return model

    def sarsa_assumptions(self) -> Any:
        if self.traits.published_as != "sarsa":
            return super().sarsa_assumptions()
        limit = self.fixed_points().roots[0].weights
        key = "assumptions", self.task, id(self.learner)
        return self.once(key, lambda: control_theory.assumptions_at(self, self.theory(), limit))
