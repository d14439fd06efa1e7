"""From problems and sampler settings to tables, and from tables back to a sampler under a trace."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgtd import limits
from jaxgtd.errors import InputError
from jaxgtd.kernels.draws import take_row, word_threshold
from jaxgtd.kernels.parameters import merge, split
from jaxgtd.problems import Environment, Problem
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.problems.saddle import SaddleProblem
from jaxgtd.samplers.acting import World
from jaxgtd.samplers.base import Sampler
from jaxgtd.samplers.continuous import ContinuousSampler, ContinuousWorld
from jaxgtd.samplers.finite import FiniteSampler, FiniteWorld, build_tables
from jaxgtd.samplers.saddle import SaddleSampler, build_saddle_tables
from jaxgtd.samplers.wrappers import Hold, Replay
from jaxgtd.theory.chains import Chain
from jaxgtd.values import choice, count, flag, number, settle, shown


@dataclass(frozen=True)
class Sampling:
    """The settings under [sampler]."""

    kind: str = "markov"
    hold: float = 0.0
    replay: int = 0
    prefill: bool = False

    def __post_init__(self) -> None:
        settle(
            self,
            kind=choice("kind", self.kind, ("markov", "iid")),
            hold=number("hold", self.hold, least=0, below=1),
            replay=count("replay", self.replay, least=0, most=limits.REPLAY),
            prefill=flag("prefill", self.prefill),
        )

    @property
    def independent(self) -> bool:
        return self.kind == "iid"

    @property
    def breaks_trajectory(self) -> str | None:
        """The setting that makes one sample not follow from the last, if there is one."""
        if self.independent:
            return 'kind = "iid"'
        return "hold" if self.hold else "replay" if self.replay else None


def problem_shape(problem: Problem, control: bool) -> Hashable:
    """Return what problems must have in common to share tables and one compiled step."""
    if isinstance(problem, FiniteProblem):
        features = problem.action_features if control else problem.features
        return "finite", problem.episodic, features.shape[1:]
    if isinstance(problem, SaddleProblem):
        rows, structure = jax.tree.flatten(problem.samples)
        ends, domains = jax.tree.flatten((problem.x_domain, problem.y_domain))
        shapes = tuple(row.shape[1:] for row in rows), tuple(map(np.shape, ends))
        return (
            "saddle",
            problem.objective,
            problem.x_size,
            problem.y_size,
            structure,
            domains,
            shapes,
        )
    numbers, parts = split(problem)
    return "continuous", parts, tuple(map(np.shape, numbers))


@dataclass(frozen=True)
class Source:
    """All that is static about where a group's samples come from."""

    shape: Any
    control: bool
    independent: bool
    holds: bool
    replay: int
    prefill: bool
    dtype: str

    def tables(self, problems: Sequence[Any], chains: Sequence[Chain]) -> Any:
        """Return the problems' arrays. `chains` is needed only for independent samples."""
        if self.shape[0] == "finite":
            laws = [chain.edge_law for chain in chains] if self.independent else None
            return build_tables(problems, self.dtype, self.control, laws)
        if self.shape[0] == "saddle":
            laws = [chain.stationary for chain in chains] if self.independent else None
            return build_saddle_tables(problems, self.dtype, laws)
        columns = map(np.array, zip(*(split(problem)[0] for problem in problems), strict=True))
        narrow = {"f": self.dtype, "i": "int32", "u": "uint32"}
        return [column.astype(narrow.get(column.dtype.kind, column.dtype)) for column in columns]

    def world(self, tables: Any, problem: Array) -> World:
        if self.shape[0] == "finite":
            return FiniteWorld(tables, problem, self.shape[1])
        numbers = [take_row(column, problem) for column in tables]
        return ContinuousWorld(merge(self.shape[1], numbers), self.dtype)

    def sampler(self, tables: Any, problem: Array, threshold: Array) -> Sampler:
        sampler: Sampler
        if self.shape[0] == "finite":
            sampler = FiniteSampler(tables, problem, self.shape[1], self.independent)
        elif self.shape[0] == "saddle":
            sampler = SaddleSampler(tables, problem, self.shape[1], self.shape[2], self.independent)
        else:
            numbers = [take_row(column, problem) for column in tables]
            sampler = ContinuousSampler(numbers, self.shape[1], self.dtype)
        if self.holds:
            sampler = Hold(sampler, threshold)
        return Replay(sampler, self.replay, self.prefill) if self.replay else sampler


def check_sampling(problem: Problem, sampling: Sampling) -> None:
    if sampling.independent and not isinstance(problem, FiniteProblem | SaddleProblem):
        raise InputError('kind = "iid" needs the stationary law, which only a finite problem has.')


def behaviour_chain(problem: FiniteProblem | SaddleProblem) -> Chain:
    finite = problem.chain if isinstance(problem, SaddleProblem) else problem
    return Chain(finite, finite.behaviour)


def make_sampler(
    problem: Problem,
    kind: str = "markov",
    *,
    hold: float = 0.0,
    replay: int = 0,
    prefill: bool = False,
) -> Sampler:
    """Return a sampler of the problem's behaviour, for your own scan. It is a pytree.

    >>> from jaxgtd.problems import Circle
    >>> sampler = make_sampler(Circle())
    >>> keys = jax.random.split(jax.random.key(0), 101)
    >>> _, transitions = jax.lax.scan(sampler.step, sampler.init(keys[0]), keys[1:])
    >>> transitions.features.shape
    (100, 3)
    """
    if not isinstance(problem, FiniteProblem | SaddleProblem | Environment):
        raise InputError(f"{shown(problem)} is not a problem. Get one from jaxgtd.load_problem.")
    sampling = Sampling(kind, hold, replay, prefill)
    check_sampling(problem, sampling)
    given: Any = problem
    source = Source(
        problem_shape(problem, control=False),
        control=False,
        independent=sampling.independent,
        holds=sampling.hold > 0,
        replay=sampling.replay,
        prefill=sampling.prefill,
        dtype=jnp.result_type(float).name,
    )
    tables = source.tables([problem], [behaviour_chain(given)] if sampling.independent else [])
    threshold = jnp.asarray(word_threshold(sampling.hold))
    return source.sampler(jax.tree.map(jnp.asarray, tables), jnp.int32(0), threshold)
