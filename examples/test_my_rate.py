"""Guards a convergence rate. Copy it, put your learner in, and run it with pytest.

Each guard has a twin with a planted fault, which shows that the guard can fail.
"""

from dataclasses import dataclass

import pytest

import jaxgtd
from jaxgtd.algorithms import GTD2, SARSA
from jaxgtd.testing import assert_rate

PROBLEM = {"name": "garnet", "states": 5, "actions": 2, "successors": 3, "features": 2}


def assert_falls_as_one_over_t(learner):
    result = jaxgtd.run(
        {
            "steps": 50_000,
            "seeds": 1024,
            "metrics": ["squared_error"],
            "problem": PROBLEM | {"off_policy": True, "discount": 0.5},
            "algorithm": learner,
            # If the scale is too small for 1/T, `run` warns and says what would do.
            "step_size": {"scale": 20, "power": 1, "offset": 40},
        }
    )
    assert_rate(result.squared_error, exponent=-1, window=(500, 50_000))


@dataclass(frozen=True)
class GTD2WithoutRatios(GTD2):
    def update(self, state, transition, step_size):
        return super().update(state, transition._replace(ratio=1.0), step_size)


@dataclass(frozen=True)
class SARSAWithoutLookahead(SARSA):
    def update(self, state, transition, step_size):
        stuck = transition._replace(next_features=transition.features)
        return super().update(state, stuck, step_size)


def test_gtd2():
    assert_falls_as_one_over_t(GTD2())


def test_gtd2_without_its_importance_ratios_is_caught():
    with pytest.raises(AssertionError, match="The rate does not hold"):
        assert_falls_as_one_over_t(GTD2WithoutRatios())


def test_sarsa():
    assert_falls_as_one_over_t(SARSA(inverse_temperature=1.0))


def test_sarsa_that_looks_ahead_to_the_wrong_pair_is_caught():
    with pytest.raises(AssertionError, match="The rate does not hold"):
        assert_falls_as_one_over_t(SARSAWithoutLookahead(inverse_temperature=1.0))
