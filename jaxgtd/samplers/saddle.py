"""Sampling the chain of a saddle problem."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgtd.errors import InputError
from jaxgtd.kernels import Transition
from jaxgtd.kernels.draws import take_row
from jaxgtd.problems.saddle import Domain, Objective, SaddleProblem
from jaxgtd.problems.sampler import Sampler
from jaxgtd.samplers.base import STATIC, Source
from jaxgtd.samplers.distributions import Distributions, build_distributions
from jaxgtd.theory.chains.chain import Chain
from jaxgtd.typing import Floats, Ints, PyTree


class SaddleTables(NamedTuple):
    """Distribution p draws problem p's first state. Those of each state's successor follow."""

    distributions: Distributions
    samples: PyTree  # leaves [state, ...]
    domains: PyTree  # leaves [problem, ...]


@dataclass(frozen=True)
class SaddleSource(Source):
    objective: Objective
    x_size: int
    shapes: Hashable  # of y, a sample and the domains

    @classmethod
    def of(cls, problem: SaddleProblem, source: Source) -> "SaddleSource":
        rows, samples = jax.tree.flatten(problem.samples)
        ends, domains = jax.tree.flatten((problem.x_domain, problem.y_domain))
        sizes = tuple(row.shape[1:] for row in rows), tuple(map(np.shape, ends))
        shapes = problem.y_size, samples, domains, sizes
        return cls(*source.common, problem.objective, problem.x_size, shapes)

    def tables(self, problems: Sequence[SaddleProblem], chains: Sequence[Chain]) -> SaddleTables:
        entries: list[tuple[Ints | int, Ints, Floats]] = []
        states, dtype = 0, self.dtype
        for index, problem in enumerate(problems):
            chain, edges = problem.chain, problem.chain.edges
            first = chains[index].stationary if self.independent else chain.initial
            entries.append((index, states + np.arange(chain.states), first))
            if not self.independent:
                distribution = len(problems) + states + edges.state
                entries.append((distribution, states + edges.next_state, edges.probability))
            states += chain.states
        samples = [problem.samples for problem in problems]
        domains = [(problem.x_domain, problem.y_domain) for problem in problems]
        return SaddleTables(
            build_distributions(entries, len(problems), states),
            jax.tree.map(lambda *rows: np.concatenate(rows, dtype=dtype), *samples),
            jax.tree.map(lambda *rows: np.array(rows, dtype), *domains),
        )

    def sampler(self, tables: SaddleTables, problem: Array) -> Sampler:
        return SaddleSampler(tables, problem, self.objective, self.x_size, self.independent)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SaddleSample:
    """One sample of the objective, with the domains that a learner must keep to."""

    data: PyTree
    domains: tuple[Domain, Domain]
    objective: Objective = field(metadata=STATIC)
    x_size: int = field(metadata=STATIC)

    def __getattr__(self, name: str) -> object:
        if name in Transition._fields:
            raise InputError(
                f"the learner reads a transition's {name}, so it does not suit a saddle problem. "
                'Use "gda", or a learner that calls sample.direction and sample.project.'
            )
        raise AttributeError(name)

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
    def words(self) -> int:
        return 2

    def start(self, key: Array) -> Array | None:
        return None if self.independent else self.tables.distributions.draw(self.problem, key[0])

    def advance(self, state: PyTree, words: Array) -> tuple[Array | None, Array]:
        distributions = self.tables.distributions
        if self.independent:
            return None, distributions.draw(self.problem, words[0])
        return distributions.draw_from_row(state, words[0]), state

    def observe(self, record: Array) -> SaddleSample:
        data = jax.tree.map(lambda rows: take_row(rows, record), self.tables.samples)
        domains = jax.tree.map(lambda rows: take_row(rows, self.problem), self.tables.domains)
        return SaddleSample(data, domains, self.objective, self.x_size)
