"""Sampling an environment with continuous states."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgtd.kernels import Transition, action_blocks, categorical_draw
from jaxgtd.kernels.draws import take_row
from jaxgtd.kernels.parameters import merge
from jaxgtd.samplers.base import STATIC, Sampler, choose


def _key(words: Array) -> Array:
    return jax.random.wrap_key_data(words[:2], impl="threefry2x32")


@dataclass(frozen=True)
class ContinuousWorld:
    """An environment, with its defaults filled in and its answers in the sweep's type."""

    environment: Any
    dtype: str

    move_words = 2
    reset_words = 2

    @property
    def episodic(self) -> bool:
        return bool(getattr(self.environment, "episodic", True) or self.time_limit)

    @property
    def time_limit(self) -> int:
        return int(getattr(self.environment, "time_limit", 0) or 0)

    def _cast(self, state: Any) -> Any:
        def cast(leaf: Any) -> Array:
            real = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
            return jnp.asarray(leaf, self.dtype if real else jnp.result_type(leaf))

        return jax.tree.map(cast, state)

    def reset(self, words: Array) -> Any:
        return self._cast(self.environment.reset(_key(words)))

    def move(self, state: Any, action: Array, words: Array) -> tuple[Any, Array, Array, Array]:
        state, reward, terminated = self.environment.step(state, action, _key(words))
        terminated = jnp.asarray(terminated, bool)
        discount = jnp.where(terminated, 0, jnp.asarray(self.environment.discount, self.dtype))
        return self._cast(state), jnp.asarray(reward, self.dtype), discount, terminated

    def features(self, state: Any) -> Array:
        return jnp.asarray(self.environment.features(state), self.dtype)

    def action_features(self, state: Any) -> Array:
        if hasattr(self.environment, "action_features"):
            return jnp.asarray(self.environment.action_features(state), self.dtype)
        return action_blocks(self.features(state), self.environment.actions)

    def behaviour(self, state: Any) -> Array:
        if hasattr(self.environment, "behaviour"):
            return jnp.asarray(self.environment.behaviour(state), self.dtype)
        return jnp.full(self.environment.actions, 1 / self.environment.actions, self.dtype)

    def ratio(self, state: Any, action: Array) -> Array:
        if not hasattr(self.environment, "target"):
            return jnp.ones((), self.dtype)
        target = jnp.asarray(self.environment.target(state), self.dtype)
        return take_row(target, action) / take_row(self.behaviour(state), action)


class Record(NamedTuple):
    state: Any
    reward: Array
    discount: Array
    next_state: Any
    ratio: Array
    ended: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ContinuousSampler(Sampler):
    """The behaviour's trajectory through an environment."""

    numbers: list[Array]
    structure: Any = field(metadata=STATIC)
    dtype: str = field(metadata=STATIC)

    @property
    def _world(self) -> ContinuousWorld:
        return ContinuousWorld(merge(self.structure, self.numbers), self.dtype)

    @property
    def _words(self) -> int:
        return 6 if self._world.episodic else 4

    def _start(self, key: Array) -> tuple[Any, Array]:
        return self._world.reset(key), jnp.zeros((), jnp.int32)

    def _advance(self, state: tuple[Any, Array], words: Array) -> tuple[tuple[Any, Array], Record]:
        world, (here, age) = self._world, state
        action = categorical_draw(world.behaviour(here), words[2])
        there, reward, discount, ended = world.move(here, action, words[:2])
        if world.time_limit:
            ended |= age + 1 >= world.time_limit
            age = jnp.where(ended, 0, age + 1)
        record = Record(here, reward, discount, there, world.ratio(here, action), ended)
        if world.episodic:
            there = choose(ended, world.reset(words[4:]), there)
        return (there, age), record

    def _observe(self, record: Record) -> Transition:
        features, next_features = map(self._world.features, (record.state, record.next_state))
        return Transition(features, record.reward, record.discount, next_features, record.ratio)

    def _outcome(self, record: Record) -> tuple[Array, Array]:
        return record.reward, record.ended
