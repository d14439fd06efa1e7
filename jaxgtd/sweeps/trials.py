"""Trying a user's environment and policy once, so that a slip in one is named before any work."""

import jax
import numpy as np

from jaxgtd.errors import InputError, users_code
from jaxgtd.kernels.parameters import split
from jaxgtd.problems import Problem
from jaxgtd.problems.arrays import Floats
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.problems.saddle import SaddleProblem
from jaxgtd.samplers.continuous import ContinuousWorld
from jaxgtd.sweeps.fingerprint import holds_foreign_code
from jaxgtd.sweeps.learner_section import Algorithm

_STATES = 16


def _check_law(what: str, law: object, actions: int) -> None:
    found = np.asarray(law, float)
    if found.shape != (actions,):
        raise InputError(f"{what} must return {actions} probabilities, not {list(found.shape)}.")
    if not (found.min() >= 0 and abs(found.sum() - 1) < 1e-3):
        raise InputError(
            f"{what} must return probabilities that sum to 1, not {found.round(4).tolist()}."
        )


def try_environment(problem: Problem) -> None:
    if isinstance(problem, FiniteProblem | SaddleProblem) or not holds_foreign_code(type(problem)):
        return
    name, key = type(problem).__name__, jax.random.key(0)
    with users_code(name):
        state = jax.jit(lambda key: problem.reset(key))(key)
        outcome = jax.eval_shape(lambda *given: problem.step(*given), state, 0, key)
        if not isinstance(outcome, tuple | list) or len(outcome) != 3:
            raise InputError(f"{name}.step must return (next state, reward, terminated).")
        for policy in ("behaviour", "target"):
            if hasattr(problem, policy):
                _check_law(f"{name}.{policy}", getattr(problem, policy)(state), problem.actions)


def try_policy(algorithm: Algorithm, problem: Problem, weights: Floats) -> None:
    learner = algorithm.learner
    if isinstance(problem, SaddleProblem) or not algorithm.controls:
        return
    if not holds_foreign_code(split(learner)[1]):
        return
    with users_code("the policy"):
        if isinstance(problem, FiniteProblem):
            options, behaviour = problem.action_features[:_STATES], problem.behaviour[:_STATES]
        else:
            world = ContinuousWorld(problem, "float32")
            state = world.reset(np.zeros(2, np.uint32))  # type: ignore[arg-type]
            options, behaviour = (
                np.asarray(part(state))[None] for part in (world.action_features, world.behaviour)
            )
        # At the usual start, zero, all actions have one value, which hides most slips.
        for point in (weights, weights + np.linspace(-0.1, 0.1, weights.size)):
            learnt = learner.init(jax.numpy.asarray(point))
            for law in np.asarray(jax.vmap(learner.act, (None, 0, 0))(learnt, options, behaviour)):
                _check_law("the policy", law, problem.actions)
