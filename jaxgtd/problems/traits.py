"""The optional members of a problem, built in or a user's. They are read here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from jax import Array

from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.typing import Floats, PyTree


@dataclass(frozen=True)
class EnvironmentTraits:
    """The optional members of an `Environment` that a step reads."""

    episodic: bool = True
    time_limit: int = 0
    behaviour: Callable[[PyTree], Array] | None = None
    target: Callable[[PyTree], Array] | None = None
    action_features: Callable[[PyTree], Array] | None = None


@dataclass(frozen=True)
class ProblemTraits:
    """The members that a problem may have, with what holds of one that lacks them."""

    notes: Sequence[str] = ()  # warnings about how it was read
    entries: int = 0  # how many numbers it holds
    initial_weights: Floats | None = None
    episodic: bool = True
    time_limit: int = 0
    terminal_hint: str = ""
    discretise: Callable[[], FiniteProblem | Mapping[str, PyTree]] | None = None
    ergodicity: Callable[[], tuple[float, float]] | None = None
