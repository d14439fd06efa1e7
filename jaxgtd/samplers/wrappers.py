"""Samplers around another: one that repeats its samples, and one that replays them."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgtd.kernels.draws import take_row, uniform_index
from jaxgtd.samplers.base import STATIC, Sampler, choose


@dataclass(frozen=True)
class _Wrapper(Sampler):
    inner: Sampler

    @property
    def _words(self) -> int:
        # The inner sampler keeps its own words, so it sees the same noise as when it is alone.
        return self.inner._words + 1

    def _observe(self, record: Any) -> Any:
        return self.inner._observe(record)

    def _outcome(self, record: Any) -> tuple[Array, Array]:
        return self.inner._outcome(record)

    def _blank(self, state: Any, key: Array, *rows: int) -> Any:
        record = jax.eval_shape(self.inner._advance, state, self.inner._draw(key))[1]
        return jax.tree.map(lambda leaf: jnp.zeros((*rows, *leaf.shape), leaf.dtype), record)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Hold(_Wrapper):
    """Repeats the last sample when a word falls below `threshold`."""

    threshold: Array

    def _start(self, key: Array) -> tuple[Any, Any, Array]:
        state = self.inner._start(key)
        return state, self._blank(state, key), jnp.zeros((), bool)

    def _advance(self, state: Any, words: Array) -> tuple[Any, Any]:
        inner, last, begun = state
        repeat = begun & (words[-1] < self.threshold)
        inner, record = choose(repeat, (inner, last), self.inner._advance(inner, words[:-1]))
        return (inner, record, jnp.ones((), bool)), record


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Replay(_Wrapper):
    """Puts each new sample in a pool of the latest `capacity`, and draws one from the pool."""

    capacity: int = field(metadata=STATIC)
    prefill: bool = field(metadata=STATIC)

    def _start(self, key: Array) -> tuple[Any, Any, Array, Array]:
        inner, zero = self.inner._start(key), jnp.zeros((), jnp.int32)
        if not self.prefill:
            return inner, self._blank(inner, key, self.capacity), zero, zero

        def gather(state: Any, counter: Array) -> tuple[Any, Any]:
            return self.inner._advance(state, self.inner._draw(key, counter))

        inner, pool = lax.scan(gather, inner, jnp.arange(self.capacity, dtype=jnp.int32))
        return inner, pool, zero, zero + self.capacity

    def _advance(self, state: Any, words: Array) -> tuple[Any, Any]:
        inner, pool, cursor, filled = state
        inner, record = self.inner._advance(inner, words[:-1])

        def stored(rows: Array, row: Array) -> Array:
            return lax.dynamic_update_index_in_dim(
                rows, row, cursor, 0, allow_negative_indices=False
            )

        # Writing before reading lets XLA update the pool in place.
        pool = jax.tree.map(stored, pool, record)
        filled = jnp.minimum(filled + 1, self.capacity)
        pick = uniform_index(words[-1], filled)
        following = jnp.where(cursor + 1 == self.capacity, 0, cursor + 1)
        return (inner, pool, following, filled), jax.tree.map(
            lambda rows: take_row(rows, pick), pool
        )
