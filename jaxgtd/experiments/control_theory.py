"""A control learner in the terms that `theory` takes: its policy, its assumptions and its model."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgtd.algorithms.control import BEHAVIOUR, POLICIES
from jaxgtd.algorithms.protocols import Traits
from jaxgtd.engines.dependence import degree_in, degrees, with_true_derivatives
from jaxgtd.errors import Unavailable, users_code
from jaxgtd.experiments import differentiated
from jaxgtd.kernels import Transition
from jaxgtd.kernels.parameters import merge, split
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.samplers.acting import Agent
from jaxgtd.samplers.finite import offered_features
from jaxgtd.theory import assumptions
from jaxgtd.theory.assumptions import Assumptions
from jaxgtd.theory.chains.chain import Chain
from jaxgtd.theory.chains.streams import control_stream
from jaxgtd.theory.ergodicity import LEAST_RHO, Ergodicity, uniform_ergodicity
from jaxgtd.theory.predictions.models import FixedPointModel, Model
from jaxgtd.theory.solutions import policies
from jaxgtd.theory.solutions.control import ControlTheory, check_searchable
from jaxgtd.theory.solutions.tabular_control import TablePolicy
from jaxgtd.theory.work import PRODUCT, Budget
from jaxgtd.typing import Floats
from jaxgtd.values import number

if TYPE_CHECKING:
    from jaxgtd.experiments.control import Control

_SOFTMAXES = ("softmax", "epsilon_softmax")
# Theory has these policies in NumPy. Any other is the learner's own `act`, differentiated.
KNOWN_POLICIES = (*_SOFTMAXES, "greedy", "epsilon_greedy", BEHAVIOUR)
_JUMPS = "the policy jumps as the weights move, so it has no Jacobian."


def _epsilon(traits: Traits) -> float:
    return traits.epsilon if traits.policy in ("epsilon_softmax", "epsilon_greedy") else 0.0


def _own_policy(experiment: "Control") -> Callable[..., Array]:
    """Return the learner's policy in one state, as a function of its numbers and weights."""
    structure, traits = split(experiment.learner)[1], experiment.traits

    def policy(
        numbers: Any, weights: Array, options: Array, behaviour: Array, allowed: Any
    ) -> Array:
        learner = merge(structure, numbers)
        agent = Agent(learner, learner.init(weights), traits.bootstrap, traits.takes_allowed)
        return agent.probabilities(options, behaviour, allowed)

    return policy


def check_steady(experiment: "Control") -> None:
    """Refuse a policy that is not a function of the weights alone, since it has no known limit."""
    learner, traits, size = experiment.learner, experiment.traits, experiment.features
    changing = experiment.algorithm.changing_fields
    by_schedule = Unavailable(f"{''.join(changing[:1])} changes with time, so the policy does.")
    if traits.policy in (*POLICIES, BEHAVIOUR):
        if set(changing) - set(traits.unused_settings):
            raise by_schedule
        return
    actions = experiment.problem.actions
    weights, options = (jax.ShapeDtypeStruct(x, np.float32) for x in ((size,), (actions, size)))
    try:
        start = jax.jit(lambda weights: learner.init(weights)).trace(weights).lojax
        acting = jax.jit(lambda *given: learner.act(*given))
        policy = acting.trace(start.out_info, options, np.ones(actions, np.float32)).lojax.jaxpr
    except TypeError:  # a schedule stood in for its number. Other faults were named before.
        raise by_schedule from None
    if degree_in(policy, [degree <= 0 for degree in degrees(start.jaxpr, [1])]):
        raise Unavailable("the policy reads more of the learner's state than its weights.")


def policy_of(experiment: "Control") -> policies.Policy:
    """Return the learner's policy as a plain float64 function of the weights."""
    problem, traits = experiment.finite(), experiment.traits
    check_searchable(problem)
    experiment.check_steady()
    features, allowed = problem.action_features, problem.allowed
    if traits.policy == BEHAVIOUR:
        return policies.fixed(features, problem.behaviour)
    if traits.policy in KNOWN_POLICIES:
        smooth = policies.softmax(features, traits.inverse_temperature, allowed)
        chosen = smooth if traits.policy in _SOFTMAXES else policies.greedy(features, allowed)
        return policies.exploring(chosen, _epsilon(traits), allowed)
    numbers, structure = split(experiment.learner)
    own = with_true_derivatives(_own_policy(experiment))
    with_slopes = jax.jacrev(lambda *given: (own(*given),) * 2, 1, has_aux=True)
    compiled = experiment.once(
        ("policy", structure), lambda: jax.jit(jax.vmap(with_slopes, (None, None, 0, 0, 0)))
    )
    tables = offered_features(problem), problem.behaviour, problem.given_allowed

    def policy(weights: Floats) -> tuple[Floats, Floats]:
        with jax.enable_x64(True), users_code("the policy"):
            slopes, chances = compiled(numbers, weights, *tables)
            return np.asarray(chances), np.asarray(slopes)

    return policy


def table_policy_of(experiment: "Control") -> TablePolicy:
    """Return the learner's policy as a function of a table of action values."""
    problem, traits = experiment.finite(), experiment.traits
    allowed = problem.allowed

    def policy(values: Floats) -> Floats:
        if traits.policy == BEHAVIOUR:
            return problem.behaviour
        if traits.policy in _SOFTMAXES:
            return policies.explored(
                policies.soft_actions(values, traits.inverse_temperature, allowed),
                _epsilon(traits),
                allowed,
            )
        if traits.policy in KNOWN_POLICIES:
            best = policies.best_actions(values, allowed, 1e-10 * np.abs(values).max())
            return policies.explored(best, _epsilon(traits), allowed)
        # A state's own row of values serves as the weights, with one-hot features for its actions.
        first = np.take_along_axis(values, allowed.argmax(axis=1)[:, None], axis=1)
        rows = np.where(allowed, values, first), np.eye(problem.actions), problem.behaviour
        with jax.enable_x64(True), users_code("the policy"):
            each = jax.vmap(_own_policy(experiment), (None, 0, None, 0, 0))
            return np.asarray(each(split(experiment.learner)[0], *rows, problem.given_allowed))

    return policy


def check_smooth(experiment: "Control") -> None:
    """Refuse a limit unless it is alone, and the mean update is smooth there."""
    found, problem = experiment.fixed_points(), experiment.finite()
    root = found.roots[0]
    if experiment.traits.policy in ("greedy", "epsilon_greedy"):
        raise Unavailable(_JUMPS)
    if not root.stable and not experiment.traits.has_auxiliary:
        raise Unavailable("every fixed point that was found is unstable.")
    if len(found.solutions) > 1:
        raise Unavailable(f"there are {len(found.solutions)} stable fixed points, so no one limit.")
    policy = experiment.theory().policy
    acting, slopes = policy(root.weights)
    if not slopes.any() and not np.allclose(acting, policy(-root.weights)[0]):
        raise Unavailable(_JUMPS)
    if experiment.traits.bootstrap == "greedy":
        features = offered_features(problem)[root.chain.recurrent]
        values = features @ root.weights
        best = np.take_along_axis(features, values.argmax(axis=1)[:, None, None], axis=1)
        tied = values >= values.max(axis=1, keepdims=True) - 1e-8 * np.abs(values).max()
        if (tied & (features != best).any(axis=2)).any():
            raise Unavailable("actions tie at the fixed point, so the greedy target has a kink.")


def differentiated_model(experiment: "Control", budget: Budget, allowed: bool) -> Model:
    """Return the model of the learner's own update. A sample is an edge with the next action."""
    problem, traits, root = (
        experiment.finite(),
        experiment.traits,
        experiment.fixed_points().roots[0],
    )
    edges, (states, actions) = problem.edges, problem.allowed.shape
    derivatives = differentiated.Derivatives(
        experiment, edges.state.size * actions, budget, allowed
    )
    coordinates, options = derivatives.coordinates, offered_features(problem)
    tables: Any = options, problem.behaviour, problem.given_allowed
    edge, ahead = np.divmod(np.arange(edges.state.size * actions), actions)
    following, live = edges.next_state[edge], root.chain.recurrent

    def sampled(z: Array) -> tuple[Array, Array, Transition]:
        """Return the policy, each sample's long-run probability, and its transition."""
        agent = Agent(
            experiment.learner, coordinates.state(z), traits.bootstrap, traits.takes_allowed
        )
        policy = jax.vmap(agent.probabilities)(*tables)
        chances = policy[edges.state, edges.action] * edges.probability
        moves = (
            jnp.zeros((states, states))
            .at[edges.state, edges.next_state]
            .add(chances * ~edges.terminal)
        )
        ending = jnp.zeros(states).at[edges.state].add(chances * edges.terminal)
        moves += ending[:, None] * problem.initial
        system = np.eye(live.size) - moves[np.ix_(live, live)] + 1
        distribution = (
            jnp.zeros(states).at[live].set(jnp.linalg.solve(system.T, np.ones(live.size)))
        )
        looked = jax.vmap(agent.looks_ahead_to)(
            options[following], policy[following], jnp.asarray(ahead)
        )
        here = options[edges.state, edges.action][edge]
        parts = here, edges.reward[edge], problem.edge_discounts[edge], looked, np.ones(edge.size)
        transitions = Transition(*map(jnp.asarray, parts))
        return (
            policy,
            (distribution[edges.state] * chances)[edge] * policy[following, ahead],
            transitions,
        )

    def mean(z: Array) -> tuple[Array, Any]:
        policy, distribution, transitions = sampled(z)
        terms = jax.vmap(lambda one: coordinates.terms(coordinates.numbers, z, one)[:2])(
            transitions
        )
        found = jnp.tensordot(distribution, terms, 1)
        return found, (found, policy, transitions)

    compiled = jax.jit(jax.jacfwd(with_true_derivatives(mean), has_aux=True))

    def evaluated(z: Floats) -> Any:
        budget.spend(derivatives.cost + PRODUCT * states**3, differentiated.DIFFERENTIATING)
        with jax.enable_x64(True), users_code(f"a step of {experiment.algorithm.name}"):
            return jax.device_get(compiled(z))

    def mean_at(z: Floats) -> tuple[Floats, Floats]:
        slopes, (terms, *_) = evaluated(z)
        return terms, slopes

    budget.spend(differentiated.COMPILING, differentiated.DIFFERENTIATING)
    form = derivatives.form(evaluated(coordinates.origin)[1][2])
    limit = derivatives.root(mean_at, root.weights, form.is_affine)
    if form.is_affine and not np.allclose(limit[: root.weights.size], root.weights):
        # Only the plain update's other roots have been sought, and this is another update.
        limit = derivatives.root(mean_at, root.weights, is_affine=False)
    slopes, (_, policy, transitions) = evaluated(limit)
    sampling = experiment.sampling
    stream, kept = control_stream(Chain(problem, policy), sampling.independent, sampling.hold)
    samples = jax.tree.map(lambda rows: rows[kept], transitions)
    found = differentiated.linearised(
        derivatives, limit, samples, stream.distribution, slopes, root.weights.size, form
    )
    model = FixedPointModel(*differentiated.fixed_point_parts(found, stream, root.solution, budget))
    found.describe(model)
    return model


def _least_probabilities(theory: ControlTheory, learner: Any, spread: float) -> Floats:
    """Return [S, A] probabilities that the policy keeps to or exceeds, all over the ball."""
    at_origin, _ = theory.policy(np.zeros(theory.features.shape[2]))
    traits, actions = Traits.of(learner), theory.problem.actions
    radius, epsilon = traits.radius or np.inf, _epsilon(traits)
    if (lipschitz := learner.lipschitz(spread)) == 0:
        return at_origin
    least = np.maximum(at_origin - (lipschitz or np.inf) * radius, epsilon / actions)
    if traits.policy in _SOFTMAXES:
        odds = np.exp(-traits.inverse_temperature * spread * radius)
        least = np.full_like(least, epsilon / actions + (1 - epsilon) * odds / (odds + actions - 1))
    return least * theory.problem.allowed


def _stated_ergodicity(problem: Any) -> Ergodicity:
    # A quadrature's m and ρ need not hold between its nodes.
    if not hasattr(problem, "ergodicity"):
        raise Unavailable(f"{type(problem).__name__} has no ergodicity() to give m and ρ.")
    with users_code("ergodicity"):
        m, rho = problem.ergodicity()
        rho = number("ergodicity's ρ", rho, least=0, most=1)
    if rho == 1:
        raise Unavailable("no m and ρ are known that hold for every policy in the ball.")
    return Ergodicity(number("ergodicity's m", m, above=0), max(rho, LEAST_RHO))


def assumptions_at(experiment: "Control", theory: ControlTheory, limit: Floats) -> Assumptions:
    learner, problem, spread = (
        experiment.learner,
        experiment.problem,
        assumptions.feature_spread(theory),
    )

    def ergodicity() -> Ergodicity:
        if not isinstance(problem, FiniteProblem):
            return _stated_ergodicity(problem)
        return uniform_ergodicity(problem, _least_probabilities(theory, learner, spread))

    with users_code("the policy's lipschitz"):
        return Assumptions(theory, limit, learner.radius, learner.lipschitz(spread), ergodicity)


def largest_inverse_temperature(experiment: "Control") -> float:
    """Return the edge of Assumption 2 for the experiment's problem, radius and kind of softmax."""
    if experiment.traits.policy not in _SOFTMAXES:
        raise Unavailable("the policy has no inverse temperature.")

    def at(beta: float) -> Assumptions:
        learner = dataclasses.replace(experiment.learner, inverse_temperature=beta)
        algorithm = dataclasses.replace(
            experiment.algorithm, learner=learner, traits=Traits.of(learner)
        )
        other = dataclasses.replace(experiment, algorithm=algorithm)
        theory = other.theory()
        return assumptions_at(other, theory, theory.root_near(np.zeros(other.features)))

    return assumptions.largest_inverse_temperature(at)


def sarsa_answers(experiment: "Control", last_step_size: Callable[[], float]) -> dict[str, Any]:
    """Return how to compute each constant of Zou, Xu and Liang (2019), for `jaxgtd.solve`."""
    given = experiment.sarsa_assumptions()
    return {
        "hold": lambda: not given.failures,
        "failed": lambda: given.failures,
        "m": lambda: given.ergodicity.m,
        "rho": lambda: given.ergodicity.rho,
        "C": lambda: given.C,
        "G": lambda: given.G,
        "lambda": lambda: given.lam,
        "w_l": lambda: -given.w_l,
        "w_s": lambda: given.w_s,
        "tau_0": lambda: given.ergodicity.time(last_step_size()),
        "assumption_2": lambda: given.w_s > 0,
        "largest_inverse_temperature": lambda: largest_inverse_temperature(experiment),
        "step_size": lambda: {"scale": given.least_scale, "power": 1.0, "offset": 1.0},
        "lemma_1_radius": lambda: given.lemma_1_radius,
    }
