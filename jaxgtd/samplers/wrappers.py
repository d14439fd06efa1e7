"""Samplers around another: one that repeats its samples, and one that replays them."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgtd.kernels.draws import take_row, uniform_index
from jaxgtd.problems.sampler import Sampler
from jaxgtd.samplers.base import STATIC, choose
from jaxgtd.typing import PyTree


@dataclass(frozen=True)
class Wrapper(Sampler):
    """A sampler of the same records as `inner`, with one more word for each step."""

    inner: Sampler

    @property
    def words(self) -> int:
        # The inner sampler keeps its own words, so it sees the same noise as when it is alone.
        return self.inner.words + 1

    def observe(self, record: PyTree) -> PyTree:
        return self.inner.observe(record)

    def outcome(self, record: PyTree) -> tuple[Array, Array]:
        return self.inner.outcome(record)

    def _blank(self, state: PyTree, key: Array, *rows: int) -> PyTree:
        record = jax.eval_shape(self.inner.advance, state, self.inner.draw_words(key))[1]
        return jax.tree.map(lambda leaf: jnp.zeros((*rows, *leaf.shape), leaf.dtype), record)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Hold(Wrapper):
    """Repeats the last sample when a word falls below `threshold`."""

    threshold: Array

    def start(self, key: Array) -> tuple[PyTree, PyTree, Array]:
        state = self.inner.start(key)
        return state, self._blank(state, key), jnp.zeros((), bool)

    def advance(self, state: PyTree, words: Array) -> tuple[PyTree, PyTree]:
        inner, last, begun = state
        repeat = begun & (words[-1] < self.threshold)
        inner, record = choose(repeat, (inner, last), self.inner.advance(inner, words[:-1]))
        return (inner, record, jnp.ones((), bool)), record


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Replay(Wrapper):
    """Puts each new sample in a pool of the latest `capacity`, and draws one from the pool."""

    capacity: int = field(metadata=STATIC)
    prefill: bool = field(metadata=STATIC)

    def start(self, key: Array) -> tuple[PyTree, PyTree, Array, Array]:
        inner, zero = self.inner.start(key), jnp.zeros((), jnp.int32)
        if not self.prefill:
            return inner, self._blank(inner, key, self.capacity), zero, zero

        def gather(state: PyTree, counter: Array) -> tuple[PyTree, PyTree]:
            return self.inner.advance(state, self.inner.draw_words(key, counter))

        inner, pool = lax.scan(gather, inner, jnp.arange(self.capacity, dtype=jnp.int32))
        return inner, pool, zero, zero + self.capacity

    def advance(self, state: PyTree, words: Array) -> tuple[PyTree, PyTree]:
        inner, pool, cursor, filled = state
        inner, record = self.inner.advance(inner, words[:-1])

        def stored(rows: Array, row: Array) -> Array:
            return lax.dynamic_update_index_in_dim(
                rows, row, cursor, 0, allow_negative_indices=False
            )

        # Writing before reading lets XLA update the pool in place.
        pool = jax.tree.map(stored, pool, record)
        filled = jnp.minimum(filled + 1, self.capacity)
        pick = uniform_index(words[-1], filled)
        following = jnp.where(cursor + 1 == self.capacity, 0, cursor + 1)
        drawn = jax.tree.map(lambda rows: take_row(rows, pick), pool)
        return (inner, pool, following, filled), drawn
