"""What every sampler does. A frozen dataclass that is one is also a problem in its own right."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxgtd.kernels.draws import random_words
from jaxgtd.typing import PyTree


class Sampler:
    """Turns its state and random words into the next sample.

    `advance` yields a compact *record*, such as an edge's number, which `observe` expands into
    features. So holding or replaying a sample stores only its record. Of these methods, `init` and
    `step` are the public ones.
    """

    @property
    def words(self) -> int:
        """How many words a step takes."""
        raise NotImplementedError

    def start(self, key: Array) -> PyTree:
        """Return the first state, given two uint32 words."""
        raise NotImplementedError

    def advance(self, state: PyTree, words: Array) -> tuple[PyTree, PyTree]:
        raise NotImplementedError

    def observe(self, record: PyTree) -> PyTree:
        raise NotImplementedError

    def outcome(self, record: PyTree) -> tuple[Array, Array]:
        """Return the record's reward, and whether its episode ended."""
        raise NotImplementedError

    def draw_words(self, key: Array, counter: Array | int = 0) -> Array:
        return random_words(key, jnp.asarray(counter), self.words)

    def init(self, key: Array) -> PyTree:
        """Return the state at the start of a run, given a JAX key."""
        return self.start(jax.random.bits(key, (2,), jnp.uint32))

    def step(self, state: PyTree, key: Array) -> tuple[PyTree, PyTree]:
        """Return the next state and a `Transition`, given a fresh JAX key."""
        state, record = self.advance(state, jax.random.bits(key, (self.words,), jnp.uint32))
        return state, self.observe(record)
