import numpy as np
import pytest

from jaxgtd.analysis import log_cubed_over_t, o1
from jaxgtd.errors import InputError
from jaxgtd.testing import assert_rate
from tests.analysis.synthetic import STEPS, labelled, noise

ERRORS = noise(256) / STEPS


def test_the_right_exponent_passes_and_a_wrong_one_gives_the_evidence():
    assert_rate(ERRORS, steps=STEPS, exponent=-1)
    evidence = r"does not hold.*-0\.[78]\d\d \(95% interval -0.* over steps 100 to 100,000"
    with pytest.raises(AssertionError, match=evidence):
        assert_rate(ERRORS * STEPS**0.2, steps=STEPS, exponent=-1)
    with pytest.raises(AssertionError, match="does not hold"):
        assert_rate(ERRORS / STEPS**0.2, steps=STEPS, exponent=-1)


@pytest.mark.parametrize("ceiling", [-1, log_cubed_over_t, o1({"scale": 1, "power": 0.5})])
def test_at_most_passes_a_faster_rate_and_fails_a_slower(ceiling):
    assert_rate(ERRORS, steps=STEPS, at_most=ceiling)
    with pytest.raises(AssertionError, match="slope of error/reference"):
        assert_rate(ERRORS * STEPS**0.85, steps=STEPS, at_most=ceiling)


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        (ERRORS[:8], r"inconclusive.*About \d+ seeds would decide"),
        (ERRORS[:1], "inconclusive.*One seed"),
        (0 * ERRORS, "inconclusive.*is 0"),
        (ERRORS * STEPS, "plateau"),
        (ERRORS * np.nan, "Every value is NaN"),
    ],
)
def test_what_cannot_be_shown_fails(errors, message):
    with pytest.raises(AssertionError, match=message):
        assert_rate(errors, steps=STEPS, exponent=-1)


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_run_that_diverges_even_after_the_window_fails(value):
    errors = ERRORS.copy()
    errors[7, -1] = value
    with pytest.raises(AssertionError, match="1 of 256 runs diverged"):
        assert_rate(errors, steps=STEPS, exponent=-1, window=(100, 50_000))


def test_every_cell_must_pass_and_the_culprit_is_named():
    errors = labelled([ERRORS, ERRORS**0.5], hold=[0.0, 0.9])
    with pytest.raises(AssertionError, match=r"1 of 2 cells did not pass.\n  hold=0.9: fail"):
        assert_rate(errors, exponent=-1)


@pytest.mark.parametrize(
    "options",
    [{}, {"exponent": -1, "at_most": -1}, {"exponent": np.nan}, {"exponent": -1, "tolerance": 0}],
)
def test_a_claim_that_is_not_one_is_bad_input(options):
    with pytest.raises(InputError):
        assert_rate(ERRORS, steps=STEPS, **options)
