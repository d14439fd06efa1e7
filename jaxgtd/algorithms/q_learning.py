"""Q-learning."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from jax import Array

from jaxgtd.algorithms.control import BEHAVIOUR, IncrementalControl
from jaxgtd.algorithms.protocols import Theory


@dataclass(frozen=True, kw_only=True)
class QLearning(IncrementalControl):
    """Looks ahead to the greedy action, whichever policy acts (Watkins, 1989)."""

    policy: str | Callable[[Array], Array] = BEHAVIOUR

    bootstrap: ClassVar[str] = "greedy"
    declared_theory = Theory("q_learning")
