"""What a metric is: a JAX function of one run at a checkpoint, in float64."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jax import Array
from jax.tree_util import Partial

from jaxgtd.typing import PyTree


class Snapshot(NamedTuple):
    """One run at a checkpoint."""

    weights: Array  # the estimate, averaged if that was asked for
    auxiliary: Array | None
    tally: PyTree
    episodes: PyTree
    state: PyTree  # the whole state, as a user's metric sees it


class Measure(Protocol):
    """How one experiment measures a metric. Experiments that are measured alike have equal ones."""

    def function(self, example: Snapshot) -> Partial:
        """Return the metric as a function of a `Snapshot` with the shapes of `example`.

        The exact answers are the `Partial`'s arguments, so all problems share one compiled program.
        """


@dataclass(frozen=True)
class WithoutAnswer:
    """The measure of a metric that needs nothing but the run."""

    compute: Callable[[Snapshot], Array]

    def function(self, example: Snapshot) -> Partial:
        return Partial(self.compute)


class Subject(Protocol):
    """What a metric may ask of an experiment. Each raises `Unavailable` where it has no answer."""

    def references(self, error: str) -> Sequence[Any]:
        """Return the solutions that the runs may tend to, if they give this error."""

    def game(self, error: str, solution: Any) -> Any:
        """Return what two weight vectors are measured against, with a method named `error`."""

    def check_rewards(self, by_episode: bool) -> None: ...

    def metric_solution(self) -> Any:
        """Return the `solution` that a user's metric is given, or None."""

    def own_metric(self, name: str) -> Callable[[Array], Array]:
        """Return the learner's or recursion's method of this name, as a function of the weights."""

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Return a value that the sweep computes only once."""


@dataclass(frozen=True)
class BuiltInMetric:
    """A metric that sweeps know by name."""

    name: str
    meaning: str
    measure: Callable[[Subject], Measure]
    dims: tuple[str, ...] = ()
    higher_is_better: bool | None = False
    is_error: bool = False  # NaN then means an overflow, and is recorded as infinity
    needs: str = "weights"  # the part of a `Snapshot` that it reads
    at_the_end: bool = False  # it is measured once, and has no `step` dimension
