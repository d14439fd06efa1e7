"""Assertions that guard a convergence rate in a test suite."""

from jaxgtd.testing.predictions import assert_matches_prediction
from jaxgtd.testing.rates import assert_rate

__all__ = ["assert_matches_prediction", "assert_rate"]
