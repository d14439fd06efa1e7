"""Sampling the chain of a saddle problem."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgtd.kernels.draws import take_row
from jaxgtd.problems.arrays import Floats, Ints
from jaxgtd.problems.saddle import Domain, Objective, SaddleProblem
from jaxgtd.samplers.base import STATIC, Sampler
from jaxgtd.samplers.laws import Laws, build_laws


class SaddleTables(NamedTuple):
    """Law p is problem p's first state. The laws of each state's successor follow."""

    laws: Laws
    samples: Any  # leaves [state, ...]
    domains: Any  # leaves [problem, ...]


def build_saddle_tables(
    problems: Sequence[SaddleProblem], dtype: str, stationary: Sequence[Floats] | None
) -> SaddleTables:
    """Stack the problems. With `stationary` laws, every draw is from those."""
    entries: list[tuple[Ints | int, Ints, Floats]] = []
    states = 0
    for index, problem in enumerate(problems):
        chain, edges = problem.chain, problem.chain.edges
        first = chain.initial if stationary is None else stationary[index]
        entries.append((index, states + np.arange(chain.states), first))
        if stationary is None:
            law = len(problems) + states + edges.state
            entries.append((law, states + edges.next_state, edges.probability))
        states += chain.states
    domains = [(problem.x_domain, problem.y_domain) for problem in problems]
    return SaddleTables(
        build_laws(entries, len(problems) + states),
        jax.tree.map(
            lambda *rows: np.concatenate(rows, dtype=dtype), *(p.samples for p in problems)
        ),
        jax.tree.map(lambda *rows: np.array(rows, dtype), *domains),
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SaddleSample:
    """One sample of the objective, with the domains that a learner must keep to."""

    data: Any
    domains: tuple[Domain, Domain]
    objective: Objective = field(metadata=STATIC)
    x_size: int = field(metadata=STATIC)

    def direction(self, point: Array) -> Array:
        """Return (−∇ₓL, ∇ᵧL) at a point that holds x and y end to end."""
        x, y = jnp.split(point, [self.x_size])
        along_x, along_y = jax.grad(self.objective, (0, 1))(x, y, self.data)
        return jnp.concatenate([-along_x, along_y])

    def project(self, point: Array) -> Array:
        parts = zip(jnp.split(point, [self.x_size]), self.domains, strict=True)
        return jnp.concatenate([z if domain is None else domain.project(z) for z, domain in parts])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SaddleSampler(Sampler):
    tables: SaddleTables
    problem: Array
    objective: Objective = field(metadata=STATIC)
    x_size: int = field(metadata=STATIC)
    independent: bool = field(metadata=STATIC)

    @property
    def _words(self) -> int:
        return 2

    def _start(self, key: Array) -> Array | None:
        return None if self.independent else self.tables.laws.draw(self.problem, key[0])

    def _advance(self, state: Any, words: Array) -> tuple[Array | None, Array]:
        laws = self.tables.laws
        if self.independent:
            return None, laws.draw(self.problem, words[0])
        first = laws.spans.shape[0] - jax.tree.leaves(self.tables.samples)[0].shape[0]
        return laws.draw(first + state, words[0]), state

    def _observe(self, record: Array) -> SaddleSample:
        data = jax.tree.map(lambda rows: take_row(rows, record), self.tables.samples)
        domains = jax.tree.map(lambda rows: take_row(rows, self.problem), self.tables.domains)
        return SaddleSample(data, domains, self.objective, self.x_size)
