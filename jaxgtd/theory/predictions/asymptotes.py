"""The rate and the constant of a mean squared error, from the update's linear part and its noise.

Near its limit a learner moves Δ = z − z* by α (ε − AΔ). The noise ε has long-run covariance Γ.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxgtd.errors import Unavailable
from jaxgtd.theory.schedules import Steps
from jaxgtd.theory.work import CALL, Budget
from jaxgtd.typing import Floats

_CLOSE = 1e-9


class Asymptote(NamedTuple):
    """error ~ constant · T^exponent. What is unknown is NaN or None, and `reason` says why.

    The arrays are over the measured coordinates.
    """

    exponent: float = math.nan
    covariance: Floats | None = None  # E ΔΔᵀ ~ covariance · T^exponent
    reason: str = ""
    lesser: tuple[float, float] = (0.0, 0.0)  # the exponent and constant of a second term
    bias: Floats | None = None  # the limit of E Δ
    floor: float = math.nan  # the limit of the error

    @property
    def constant(self) -> float:
        return math.nan if self.covariance is None else float(np.trace(self.covariance))


class Linearisation:
    """A, in coordinates whose first `measured` make up the error. A subclass supplies the noise."""

    # Where a second vector moves on a faster timescale, the power at which its steps fall.
    faster_decay: float | None = None

    def __init__(self, matrix: Floats, measured: int, noisy: bool, budget: Budget) -> None:
        self.matrix, self.measured, self.noisy, self.budget = matrix, measured, noisy, budget

    def covariance(self) -> Floats:
        """Return Γ. Like the next two, it raises `Unavailable` where that is not known."""
        raise NotImplementedError

    def drift(self) -> Floats:
        """Return v, such that a step α shifts the mean update by αv. Dependent samples cause it."""
        raise NotImplementedError

    def start(self) -> Floats:
        """Return Δ at the start, if the whole way from there is linear."""
        raise NotImplementedError

    @cached_property
    def rates(self) -> np.ndarray:
        return np.linalg.eigvals(self.matrix)

    @cached_property
    def contraction(self) -> float:
        """κ, the least real part among A's eigenvalues; 0 if rounding hides its sign."""
        least = float(self.rates.real.min())
        return least if abs(least) > 1e-13 * np.abs(self.rates).max() else 0.0

    def lyapunov(self, matrix: Floats, covariance: Floats) -> Floats:
        self.budget.spend(100 * CALL + 25 * len(matrix) ** 3, "the constant")
        return linalg.solve_continuous_lyapunov(matrix, covariance)

    def measured_part(self, matrix: Floats) -> Floats:
        return matrix[: self.measured, : self.measured]

    @cached_property
    def spread(self) -> Floats:
        """Σ, where AΣ + ΣAᵀ = Γ: the last iterate's covariance for each unit of a small step."""
        return self.measured_part(self.lyapunov(self.matrix, self.covariance()))

    @cached_property
    def inverse(self) -> Floats:
        """The measured rows of A⁻¹."""
        return np.linalg.inv(self.matrix)[: self.measured]

    @cached_property
    def variance(self) -> Floats:
        """A⁻¹ΓA⁻ᵀ: T times the covariance of an average (Polyak and Juditsky, 1992)."""
        return self.inverse @ self.covariance() @ self.inverse.T


def asymptote(model: Linearisation, steps: Steps, average: str) -> Asymptote:
    """Return the limit for a stable learner whose steps fall, with time or with the horizon."""
    if not steps.converge:
        return Asymptote(0.0, reason="the steps have a bounded sum, so the error stops falling.")
    if steps.decay == 1:
        return _harmonic(model, steps.scale, average)
    if not model.noisy:
        return noiseless(steps, average)
    if average != "none":
        return _averaged(model, steps, average)
    try:
        return Asymptote(-steps.decay, steps.scale * model.spread)
    except Unavailable as reason:
        return Asymptote(-steps.decay, reason=str(reason))


def _start_exponent(steps: Steps, average: str) -> float:
    """Return the rate at which an average forgets the steps that it took to leave the start."""
    if average == "weighted":
        return -2 * (1 - steps.decay)
    return -2 * (1 - steps.horizon_power / (1 - steps.power)) if average == "uniform" else -math.inf


def noiseless(steps: Steps, average: str) -> Asymptote:
    """Return the limit where every sample agrees on z*, for steps that fall slower than 1/T."""
    cause = "there is no noise at the fixed point, so"
    if average in ("none", "tail"):
        return Asymptote(reason=f"{cause} the error falls faster than any power of T.")
    return Asymptote(
        _start_exponent(steps, average), reason=f"{cause} the start sets the constant."
    )


def safe_scale(side: str, edge: float) -> str:
    """Say "above" or "below" an edge, rounded so that the scale as printed is enough."""
    unit = 10.0 ** (math.floor(math.log10(edge)) - 2)
    return f"{side} {(math.ceil if side == 'above' else math.floor)(edge / unit) * unit:.3g}"


def _harmonic(model: Linearisation, gain: float, average: str) -> Asymptote:
    """The step is g/t."""
    if average == "weighted":
        return Asymptote(
            reason="an average weighted by steps of 1/t falls as 1/ln²T: no power of T."
        )
    speed = 2 * gain * model.contraction
    if not model.noisy:
        reason = "there is no noise at the fixed point, so the start sets the constant."
        return Asymptote(-min(speed, 2 if average == "uniform" else math.inf), reason=reason)
    if speed < 1 + _CLOSE:
        order = "ln T/T" if speed > 1 - _CLOSE else "T^(−2gκ), not 1/T"
        return Asymptote(
            -1.0 if speed > 1 - _CLOSE else -speed,
            reason=f"2gκ = {speed:.3g} is not above 1, so the error falls as {order}, and has no "
            f"constant. A scale {safe_scale('above', gain / speed)} would give 1/T.",
        )
    try:
        return Asymptote(-1.0, _harmonic_constant(model, gain, average))
    except Unavailable as reason:
        return Asymptote(-1.0, reason=str(reason))


def _harmonic_constant(model: Linearisation, gain: float, average: str) -> Floats:
    matrix, noise = gain * model.matrix, gain**2 * model.covariance()
    size, measured = len(matrix), model.measured
    if average == "none":
        return model.measured_part(model.lyapunov(matrix - np.eye(size) / 2, noise))
    # The mean so far moves by (z − mean)/t, so it joins z as more coordinates, put first.
    matrix = linalg.block_diag(np.eye(measured), matrix)
    matrix[:measured, measured : 2 * measured] = -np.eye(measured)
    joint = model.lyapunov(matrix - np.eye(len(matrix)) / 2, np.pad(noise, (measured, 0)))
    if average == "uniform":
        return model.measured_part(joint)
    # The tail's mean is twice the mean to T, less the mean to T/2.
    lagged = linalg.expm(-math.log(2) * matrix) @ joint
    return model.measured_part(6 * joint - 4 * (lagged + lagged.T))


def _averaged(model: Linearisation, steps: Steps, average: str) -> Asymptote:
    """The error is a variance, plus the square of two biases: from the steps and from the start."""
    scale, power = steps.scale, steps.power
    if not power and average == "weighted":
        average = "uniform"
    try:
        drifts = bool(model.drift().any())
    except Unavailable:
        drifts = True
    exponents = (
        -1.0,
        -2 * (model.faster_decay or steps.decay) if drifts else -math.inf,
        _start_exponent(steps, average),
    )
    exponent = round(max(exponents), 10)
    by_noise, by_drift, by_start = (each > exponent - _CLOSE for each in exponents)
    if average == "weighted" or (by_start and power):
        logs = " The exponent holds up to logarithms." * (power == 0.5)
        reason = f"this average's constant is not known, since the start weighs on it.{logs}"
        return Asymptote(exponent, reason=reason)
    # The mean of t^−power over the average's steps, against its value at T.
    mean_step = (2 - 2**power if average == "tail" else 1) / (1 - power)
    try:
        shift = np.zeros(len(model.matrix))
        if by_drift:
            shift += scale * mean_step * model.drift()
        if by_start:
            shift += model.start() / scale
        variance = model.variance * (2 if average == "tail" else 1)
    except Unavailable as reason:
        return Asymptote(exponent, reason=str(reason))
    bias = np.outer(model.inverse @ shift, model.inverse @ shift)
    if by_noise:
        return Asymptote(exponent, variance + bias)
    return Asymptote(exponent, bias, lesser=(-1.0, float(np.trace(variance))))
