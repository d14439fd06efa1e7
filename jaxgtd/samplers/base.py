"""What every sampler does."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxgtd.kernels.draws import random_words

Tree = TypeVar("Tree")

STATIC = {"static": True}


def choose(condition: Array, chosen: Tree, other: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


class Sampler:
    """Turns its state and random words into the next sample.

    `advance` yields a compact *record*, such as an edge's number, which `observe` expands into
    features. So holding or replaying a sample stores only its record.
    """

    @property
    def _words(self) -> int:
        """How many words a step takes."""
        raise NotImplementedError

    def _start(self, key: Array) -> Any:
        """Return the first state, given two uint32 words."""
        raise NotImplementedError

    def _advance(self, state: Any, words: Array) -> tuple[Any, Any]:
        raise NotImplementedError

    def _observe(self, record: Any) -> Any:
        raise NotImplementedError

    def _outcome(self, record: Any) -> tuple[Array, Array]:
        """Return the record's reward, and whether its episode ended."""
        raise NotImplementedError

    def _draw(self, key: Array, counter: Array | int = 0) -> Array:
        return random_words(key, jnp.asarray(counter), self._words)

    def init(self, key: Array) -> Any:
        """Return the state at the start of a run, given a JAX key."""
        return self._start(jax.random.bits(key, (2,), jnp.uint32))

    def step(self, state: Any, key: Array) -> tuple[Any, Any]:
        """Return the next state and a `Transition`, given a fresh JAX key."""
        state, record = self._advance(state, jax.random.bits(key, (self._words,), jnp.uint32))
        return state, self._observe(record)
