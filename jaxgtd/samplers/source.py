"""The settings under [sampler], and the sampler that they make of a problem."""

from collections.abc import Hashable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxgtd import limits
from jaxgtd.errors import InputError
from jaxgtd.kernels.draws import word_threshold
from jaxgtd.problems import Problem
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.problems.saddle import SaddleProblem
from jaxgtd.problems.sampler import Sampler
from jaxgtd.samplers.base import Source
from jaxgtd.samplers.continuous import ContinuousSource
from jaxgtd.samplers.finite import FiniteSource
from jaxgtd.samplers.saddle import SaddleSource
from jaxgtd.samplers.wrappers import Hold, Replay, Wrapper
from jaxgtd.theory.chains.chain import Chain
from jaxgtd.values import choice, count, flag, number, set_fields, shown

# What each `kind` wraps the problem's own sampler in. The class's fields after `inner` are settings
# under [sampler]. Theory knows the two kinds that leave the sampler as it is.
KINDS: dict[str, type[Wrapper] | None] = {"markov": None, "iid": None}


@dataclass(frozen=True)
class Sampling:
    """The settings under [sampler]."""

    kind: str = "markov"
    hold: float = 0.0
    replay: int = 0
    prefill: bool = False
    own: tuple[tuple[str, Hashable], ...] | None = None  # the kind's settings, by name

    def __post_init__(self) -> None:
        set_fields(
            self,
            kind=choice("kind", self.kind, KINDS),
            hold=number("hold", self.hold, least=0, below=1),
            replay=count("replay", self.replay, least=0, most=limits.REPLAY),
            prefill=flag("prefill", self.prefill),
        )

    @property
    def independent(self) -> bool:
        return self.kind == "iid"

    @property
    def is_known(self) -> bool:
        """Whether theory knows this kind of sampler."""
        return KINDS[self.kind] is None

    @property
    def is_fresh(self) -> bool:
        """Whether the samples are independent, and none is held."""
        return self.independent and not self.hold

    @property
    def breaks_trajectory(self) -> str | None:
        """The setting that makes one sample not follow from the last, if there is one."""
        if self.kind != "markov":
            return f'kind = "{self.kind}"'
        return "hold" if self.hold else "replay" if self.replay else None

    def source(
        self, problem: Problem, dtype: str, control: bool = False, sparse: bool = False
    ) -> Source:
        common = Source(dtype, control, self.independent, sparse)
        if isinstance(problem, FiniteProblem):
            return FiniteSource.of(problem, common)
        if isinstance(problem, SaddleProblem):
            return SaddleSource.of(problem, common)
        if self.independent:
            raise InputError(
                'kind = "iid" needs the stationary distribution, which only a finite problem has.'
            )
        return ContinuousSource.of(problem, common)

    def wrapped(self, sampler: Sampler, threshold: Array) -> Sampler:
        """Return the problem's sampler with these settings. `threshold` stands for `hold`."""
        if (wrap := KINDS[self.kind]) is not None:
            sampler = wrap(sampler, **dict(self.own or ()))
        if self.hold:
            sampler = Hold(sampler, threshold)
        return Replay(sampler, self.replay, self.prefill) if self.replay else sampler

    def sampler(self, problem: Problem) -> Sampler:
        """Return the sampler of one problem, outside a sweep."""
        source = self.source(problem, jnp.result_type(float).name)
        tables = source.tables([problem], [behaviour_chain(problem)] if self.independent else [])
        sampler = source.sampler(jax.tree.map(jnp.asarray, tables), jnp.int32(0))
        return self.wrapped(sampler, jnp.asarray(word_threshold(self.hold)))


def behaviour_chain(problem: Problem) -> Chain:
    finite = problem.chain if isinstance(problem, SaddleProblem) else problem
    assert isinstance(finite, FiniteProblem)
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

    Args:
        problem: From `jaxgtd.load_problem`, or an environment of your own.
        kind: "markov" for one trajectory, or "iid" for draws from its stationary distribution.
        hold: The chance of repeating the last sample.
        replay: Samples are drawn from a pool of the latest this many.
        prefill: Whether that pool is full at the start.

    >>> from jaxgtd.problems import Circle
    >>> sampler = make_sampler(Circle())
    >>> keys = jax.random.split(jax.random.key(0), 101)
    >>> _, transitions = jax.lax.scan(sampler.step, sampler.init(keys[0]), keys[1:])
    >>> transitions.features.shape
    (100, 3)
    """
    if not isinstance(problem, Problem):
        raise InputError(f"{shown(problem)} is not a problem. Get one from jaxgtd.load_problem.")
    return Sampling(kind, hold, replay, prefill).sampler(problem)
