"""Expected SARSA."""

from dataclasses import dataclass
from typing import ClassVar

from jaxgtd.algorithms.control import IncrementalControl
from jaxgtd.algorithms.protocols import Theory


@dataclass(frozen=True, kw_only=True)
class ExpectedSARSA(IncrementalControl):
    """SARSA with the next action averaged out (van Seijen et al., 2009)."""

    bootstrap: ClassVar[str] = "expected"
    declared_theory = Theory("expected_sarsa")
