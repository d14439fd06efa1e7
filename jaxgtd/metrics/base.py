"""What a metric is: a JAX function of one run at a checkpoint, in float64."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxgtd.engines.program import PyTree
from jaxgtd.engines.templates import with_numbers_apart
from jaxgtd.errors import InputError, users_code
from jaxgtd.values import flag, set_fields, shown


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

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Return a value that the sweep computes only once."""


@dataclass(frozen=True)
class Metric:
    """A metric of your own.

    Args:
        compute: A JAX function `compute(state, solution)` of one run's state, which returns a
            number or an array. `solution` has the `fixed_point`, or is None where there is none.
        name: Its name in the result; by default the function's.
        dims: A name for each axis of the array that it returns.
        higher_is_better: Whether the best step size is the one that raises it. It then has no rate.

    >>> Metric(lambda state, solution: state.weights[:2], "first_two", dims=("weight",)).dims
    ('weight',)
    """

    compute: Callable[[Any, Any], Any]
    name: str | None = None
    dims: tuple[str, ...] = ()
    higher_is_better: bool = False

    is_error: ClassVar[bool] = False
    needs: ClassVar[str] = "state"
    at_the_end: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not callable(self.compute):
            raise InputError(
                f"the metric {shown(self.compute)} must be a function of (state, solution)."
            )
        dims = (self.dims,) if isinstance(self.dims, str) else tuple(self.dims)
        if not all(isinstance(dim, str) for dim in dims) or len(set(dims)) < len(dims):
            raise InputError(f"a metric's dims must be different names, not {shown(self.dims)}.")
        name = self.name or getattr(self.compute, "__name__", type(self.compute).__name__)
        better = flag("higher_is_better", self.higher_is_better)
        set_fields(self, name=str(name), dims=dims, higher_is_better=better)

    def measure(self, subject: Subject) -> "UsersMeasure":
        solution = subject.metric_solution()
        return subject.once((self.name, id(solution)), lambda: UsersMeasure(self, solution))


def _of_state(function: Partial, run: Snapshot) -> Array:
    [value] = function(*jax.tree.leaves(run.state))
    return value


class UsersMeasure:
    def __init__(self, metric: Metric, solution: Any) -> None:
        self._metric = metric
        self._compute = jax.jit(lambda state: jnp.asarray(metric.compute(state, solution)))

    def traced(self, example: Snapshot) -> jax.stages.Traced:
        """Return the metric traced on one run's state, which checks it."""
        name, dims = self._metric.name, self._metric.dims
        with jax.enable_x64(True), users_code(f"the metric {name}"):
            traced = self._compute.trace(example.state)
        if len(shape := traced.out_info.shape) != len(dims):
            wanted = f"an array along {', '.join(dims)}" if dims else "one number"
            raise InputError(
                f"the metric {name} must return {wanted}, not shape {list(shape)}. Name each axis "
                "with jaxgtd.Metric(function, dims=...)."
            )
        return traced

    def function(self, example: Snapshot) -> Partial:
        with jax.enable_x64(True):
            return Partial(_of_state, with_numbers_apart(self.traced(example).lojax.jaxpr))


@dataclass(frozen=True)
class BuiltInMetric:
    """A metric that sweeps know by name."""

    name: str
    meaning: str
    measure: Callable[[Subject], Measure]
    dims: tuple[str, ...] = ()
    higher_is_better: bool = False
    is_error: bool = False  # NaN then means an overflow, and is recorded as infinity
    needs: str = "weights"  # the part of a `Snapshot` that it reads
    at_the_end: bool = False  # it is measured once, and has no `step` dimension


AnyMetric = Metric | BuiltInMetric
