"""Theorems 1 to 3 of Zou, Xu and Liang (2019): bounds on the mean of ‖θ − θ*‖².

Each takes the numbers of updates made, and raises `Unavailable` where an assumption fails.
"""

from typing import NamedTuple

import numpy as np

from jaxgtd.errors import Unavailable
from jaxgtd.papers.theorems.zou_assumptions import ROUNDING, Assumptions
from jaxgtd.typing import Floats


class BoundValues(NamedTuple):
    values: Floats  # NaN where the theorem says nothing yet
    largest_error: float
    tau_0: Floats


def _times(given: Assumptions, step_sizes: Floats | float, period: int = 1) -> Floats:
    """Return τ₀: the least multiple of `period` at which m ρᵗ is within each step size."""
    times = np.vectorize(given.ergodicity.time, otypes=[float])(step_sizes)
    return period * np.ceil(times / period)


def _decay_rate(given: Assumptions, scale: float) -> float:
    """Return the w for which scale/(t + 1) is 1/(2w(t + 1))."""
    if scale * ROUNDING < given.least_scale:
        raise Unavailable(
            f"the step size's scale is {scale:.6g}, but must be at least 1/(2 w_s) = "
            f"{given.least_scale:.6g}."
        )
    return 1 / (2 * scale)


def _check_constant(given: Assumptions, step_size: float, period: int) -> None:
    if step_size >= (limit := given.least_scale / period):
        name = "1/(2 w_s)" if period == 1 else "1/(2 w_s B)"
        raise Unavailable(
            f"the step size is {step_size:.6g}, but must be below {name} = {limit:.6g}."
        )


def theorem_1(given: Assumptions, steps: Floats, scale: float) -> BoundValues:
    """Bound SARSA with the steps scale/(t + 1)."""
    w, updates = _decay_rate(given, scale), np.asarray(steps, float)
    g, c, rho = given.G, given.C, given.ergodicity.rho
    tau, t = _times(given, scale / (updates + 1)), np.where(updates > 0, updates, np.nan)
    bias = 4 * c * given.actions * g * tau**2 + (12 + 2 * given.lam * c) * tau + 1
    values = g**2 * (bias * (np.log(t) + 1) / 4 + 2 * (tau * w + w + 1 / rho)) / (w**2 * t)
    return BoundValues(values, given.largest_error, tau)


def theorem_2(
    given: Assumptions, steps: Floats, step_size: float, first_error: float
) -> BoundValues:
    """Bound SARSA with a constant step, from a start whose squared error is `first_error`."""
    _check_constant(given, step_size, 1)
    g, c, rho, tau = given.G, given.C, given.ergodicity.rho, _times(given, step_size)
    bias = (12 + 2 * given.lam * c) * tau + 4 * g * c * given.actions * tau**2 + 8 / rho + 1
    fall = np.exp(-2 * step_size * given.w_s * np.asarray(steps, float))
    values = fall * first_error + step_size * g**2 * bias / (2 * given.w_s)
    return BoundValues(values, given.largest_error, tau)


def _between(given: Assumptions, values: Floats, travel: Floats) -> Floats:
    """Carry a bound past its policy improvement: the weights move by at most G times each step."""
    return (np.sqrt(values) + given.G * travel) ** 2


def theorem_3_decaying(given: Assumptions, steps: Floats, scale: float, period: int) -> BoundValues:
    """Bound fitted SARSA with the steps scale/t, for updates counted from t = 1."""
    w, (rounds, extra) = _decay_rate(given, scale), np.divmod(np.asarray(steps, float), period)
    g, c, rho, b = given.G, given.C, given.ergodicity.rho, period
    last = scale / np.maximum(rounds * b, 1)
    tau, t = _times(given, last, b), np.where(rounds > 0, rounds, np.nan)
    slack = given.lam * c
    bias = (6 + slack) * tau + (6.5 + slack) * b + c * given.actions * g * tau**2
    total = 4 * (tau + b) * w + (np.log(t) + 1) * bias + 4 / rho + b / 2
    values = g**2 * total / (w**2 * b * t)
    return BoundValues(_between(given, values, extra * last), given.largest_error, tau)


def theorem_3_constant(
    given: Assumptions, steps: Floats, step_size: float, first_error: float, period: int
) -> BoundValues:
    """Bound fitted SARSA with a constant step.

    The term in τ₀² is as printed. It lacks the factor C that it has in the other three bounds,
    which only loosens it, since Assumption 2 makes C small.
    """
    _check_constant(given, step_size, period)
    rounds, extra = np.divmod(np.asarray(steps, float), period)
    g, rho, b = given.G, given.ergodicity.rho, period
    tau = _times(given, step_size, b)
    bias = b + 2 * (6 + given.lam * given.C) * (tau + b) + 8 / rho + 2 * given.actions * g * tau**2
    fall = np.exp(-2 * given.w_s * b * step_size * rounds)
    values = fall * first_error + step_size * g**2 * bias / (2 * given.w_s)
    return BoundValues(_between(given, values, extra * step_size), given.largest_error, tau)
