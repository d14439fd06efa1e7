"""The loop in which a learner's own policy chooses the actions."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgtd.kernels import Transition, categorical_draw, expected_features, greedy_features
from jaxgtd.kernels.draws import random_words, take_row
from jaxgtd.samplers.base import choose
from jaxgtd.samplers.continuous import ContinuousWorld
from jaxgtd.samplers.finite import FiniteWorld

World = FiniteWorld | ContinuousWorld


class Actor(NamedTuple):
    """Where a run stands, and the action it is about to take."""

    state: Any
    action: Array
    features: Array
    age: Array | None  # steps into the episode, if there is a time limit


def acting_words(world: World) -> int:
    """A step's words are for the action, the move, a restart, and the action at a time limit."""
    return 1 + world.move_words + world.episodic * world.reset_words + bool(world.time_limit)


def _decide(
    world: World, learner: Any, learnt: Any, state: Any, word: Array
) -> tuple[Array, Array, Array]:
    """Return an action, its features, and the features that an update looks ahead to."""
    options = world.action_features(state)
    probabilities = learner.act(learnt, options, world.behaviour(state)).astype(options.dtype)
    action = categorical_draw(probabilities, word)
    features = take_row(options, action)
    bootstrap = getattr(learner, "bootstrap", "sampled")
    if bootstrap == "sampled":
        return action, features, features
    if bootstrap == "expected":
        return action, features, expected_features(options, probabilities)
    return action, features, greedy_features(options, learner.estimate(learnt))


def start_acting(world: World, learner: Any, learnt: Any, key: Array) -> Actor:
    words = random_words(key, jnp.uint32(0), 1 + world.reset_words)
    state = world.reset(words[1:])
    action, features, _ = _decide(world, learner, learnt, state, words[0])
    return Actor(state, action, features, jnp.zeros((), jnp.int32) if world.time_limit else None)


def act(
    world: World, learner: Any, learnt: Any, actor: Actor, words: Array
) -> tuple[Actor, Transition, Array]:
    """Take the actor's action and draw the next. Also return whether the episode ended."""
    reached, reward, discount, ended = world.move(actor.state, actor.action, words[1:])
    state, age = reached, actor.age
    if age is not None:
        ended |= age + 1 >= world.time_limit
        age = jnp.where(ended, 0, age + 1)
    if world.episodic:
        state = choose(ended, world.reset(words[1 + world.move_words :]), reached)
    action, features, ahead = _decide(world, learner, learnt, state, words[0])
    if world.time_limit:
        # A time limit is no termination: look ahead from the state reached, not from the restart.
        ahead = jnp.where(ended, _decide(world, learner, learnt, reached, words[-1])[2], ahead)
    transition = Transition(actor.features, reward, discount, ahead, jnp.ones_like(reward))
    return Actor(state, action, features, age), transition, ended
