"""The step of one run: a source of samples, a learner, a step size and an average, composed."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgtd.kernels.averaging import Average, average_add, average_fold, average_init
from jaxgtd.kernels.draws import random_words
from jaxgtd.kernels.parameters import merge
from jaxgtd.samplers.acting import act, acting_words, start_acting
from jaxgtd.samplers.source import Source


class Stream(NamedTuple):
    key: Any  # two uint32 words, from the root seed and the seed's index
    problem: Any
    hold: Any  # a threshold on a word


class Setting(NamedTuple):
    learner: list[Any]
    step_size: list[Any]


class Tally(NamedTuple):
    rewards: Average
    episode: Array  # the return so far
    latest: Array  # the return of the last episode that ended
    ended: Array  # whether one has


class Run(NamedTuple):
    learner: Any
    average: Average | None
    actor: Any
    tally: Tally | None


@dataclass(frozen=True)
class RunProgram:
    """An engine's `Program`. Every field is structure: the numbers come as arguments."""

    source: Source
    words: int
    learner: Hashable
    step_size: Hashable
    average: str
    tallies: bool
    # A user's code may read a global that has changed, so its traces serve one sweep only.
    sweep: Hashable = None

    def vectors(self, setting: Setting, state: Any) -> tuple[Array, Array | None]:
        """Return the learner's estimate, and its second vector if it has one."""
        learner = merge(self.learner, setting.learner)
        second = learner.auxiliary(state) if hasattr(learner, "auxiliary") else None
        return learner.estimate(state), second

    def start_shared(self, tables: Any, stream: Stream) -> Any:
        if self.source.control:
            return None
        return self.source.sampler(tables, stream.problem, stream.hold)._start(_start_key(stream))

    def start_own(self, tables: Any, stream: Stream, setting: Setting, weights: Array) -> Run:
        learner = merge(self.learner, setting.learner)
        state = jax.tree.map(jnp.asarray, learner.init(weights))
        average = None if self.average == "none" else average_init(self.vectors(setting, state))
        actor = tally = None
        if self.source.control:
            world = self.source.world(tables, stream.problem)
            actor = start_acting(world, learner, state, _start_key(stream))
        if self.tallies:
            zero = jnp.zeros((), weights.dtype)
            tally = Tally(average_init(zero), zero, zero, jnp.zeros((), bool))
        return Run(state, average, actor, tally)

    def noise(self, stream: Stream, t: Array) -> Array:
        return random_words(stream.key, t, self.words)

    def schedule(self, setting: Setting, t: Array) -> Array:
        return merge(self.step_size, setting.step_size)(t)

    def sample(self, tables: Any, stream: Stream, shared: Any, noise: Array) -> tuple[Any, Any]:
        if self.source.control:
            return shared, noise
        sampler = self.source.sampler(tables, stream.problem, stream.hold)
        shared, record = sampler._advance(shared, noise)
        return shared, (
            sampler._observe(record),
            sampler._outcome(record) if self.tallies else None,
        )

    def update(
        self, tables: Any, stream: Stream, setting: Setting, own: Run, sample: Any, scheduled: Array
    ) -> Run:
        learner = merge(self.learner, setting.learner)
        state, average, actor, tally = own
        if self.source.control:
            world = self.source.world(tables, stream.problem)
            actor, transition, ended = act(world, learner, state, actor, sample)
            outcome = transition.reward, ended
        else:
            transition, outcome = sample
        if average is not None:
            weight = scheduled if self.average == "weighted" else 1.0
            average = average_add(average, self.vectors(setting, state), weight)
        if tally is not None:
            tally = _tallied(tally, *outcome)
        return Run(learner.update(state, transition, scheduled), average, actor, tally)

    def fold(self, own: Run) -> Run:
        state, average, actor, tally = own
        kind: Any = self.learner.kind  # type: ignore[attr-defined]
        return Run(
            kind._fold(state) if hasattr(kind, "_fold") else state,
            None if average is None else average_fold(average),
            actor,
            None if tally is None else tally._replace(rewards=average_fold(tally.rewards)),
        )


def words_needed(source: Source, tables: Any) -> int:
    """Return how many random words a step takes."""
    found = []

    def look(tables: Any) -> None:
        first = jnp.int32(0)
        if source.control:
            found.append(acting_words(source.world(tables, first)))
        else:
            found.append(source.sampler(tables, first, jnp.uint32(0))._words)

    jax.eval_shape(look, tables)
    return found[0]


def _start_key(stream: Stream) -> Array:
    # No step has this counter, since steps fit in an int32.
    return random_words(stream.key, jnp.uint32(2**32 - 1), 2)


def _tallied(tally: Tally, reward: Any, ended: Array) -> Tally:
    episode = tally.episode + reward
    return Tally(
        average_add(tally.rewards, reward),
        jnp.where(ended, 0, episode),
        jnp.where(ended, episode, tally.latest),
        tally.ended | ended,
    )
