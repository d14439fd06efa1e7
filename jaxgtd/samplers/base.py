"""How a problem is sampled: by its behaviour, or by a learner that acts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxgtd.kernels.transition import Vector
from jaxgtd.problems.sampler import Sampler
from jaxgtd.theory.chains.chain import Chain
from jaxgtd.typing import PyTree

Tree = TypeVar("Tree")

STATIC = {"static": True}


def choose(condition: Array, chosen: Tree, other: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


class Dynamics(Protocol):
    """A problem, for a learner that chooses the actions."""

    @property
    def episodic(self) -> bool: ...

    @property
    def time_limit(self) -> int: ...

    @property
    def words_each(self) -> int:
        """How many random words a move takes, and how many a reset."""

    def reset(self, words: Array) -> PyTree: ...

    def restarted(self, ended: Array, words: Array, state: PyTree) -> PyTree:
        """Return a fresh first state if the episode has `ended`, and otherwise `state`."""

    def move(
        self, state: PyTree, action: Array, words: Array
    ) -> tuple[PyTree, Array, Array, Array]:
        """Return the next state, the reward, the discount and whether the episode terminated."""

    def action_features(self, state: PyTree) -> Vector:
        """Return [A, d]. An action that is not allowed has the first allowed action's features."""

    def behaviour(self, state: PyTree) -> Array: ...

    def allowed(self, state: PyTree) -> Array | None:
        """Return [A] truth values, or None if every action is always allowed."""


@dataclass(frozen=True)
class Source:
    """What problems of one kind must have in common to share tables and one compiled step."""

    dtype: str
    control: bool  # the features are those of state-action pairs
    independent: bool  # samples are drawn from the stationary distribution
    sparse: bool  # features stay sparse, where the problem's are

    @property
    def common(self) -> tuple[str, bool, bool, bool]:
        """The fields above, which a subclass's come after."""
        return self.dtype, self.control, self.independent, self.sparse

    def tables(self, problems: Sequence[Any], chains: Sequence[Chain]) -> PyTree:
        """Return the problems' arrays. Their `chains` are given only for independent samples."""
        raise NotImplementedError

    def sampler(self, tables: PyTree, problem: Array) -> Sampler:
        """Return the sampler of the behaviour, in the problem of this index."""
        raise NotImplementedError

    def dynamics(self, tables: PyTree, problem: Array) -> Dynamics:
        raise NotImplementedError
