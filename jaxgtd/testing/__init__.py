"""Assertions that guard a convergence rate, or a learner's contract, in a test suite."""

from collections.abc import Sequence
from typing import Any

from jaxgtd.testing.predictions import assert_matches_prediction
from jaxgtd.testing.rates import assert_rate

__all__ = ["assert_matches_prediction", "assert_rate", "check_algorithm"]


def check_algorithm(learner: Any, *, engines: Sequence[str] = ("xla", "fused")) -> None:
    """Raise an AssertionError unless a learner keeps the contract of the built-in ones.

    Its state keeps its shapes and types; under `jit` and `vmap` it gives what a plain loop gives,
    from one trace; and a short sweep gives the same on each of `engines`.
    """
    # Imported here, so that testing the rate of plain arrays does not load JAX.
    from jaxgtd.testing.contract import check_contract

    check_contract(learner, engines)
