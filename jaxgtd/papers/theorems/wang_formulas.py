"""Lemma 1, Theorem 1 and the orders of Theorem 2 in Wang et al. (2017)."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxgtd.papers.theorems.wang_constants import Constants
from jaxgtd.theory.schedules import StepSums
from jaxgtd.theory.solutions.solution import Solution
from jaxgtd.typing import Floats


def gap_bound(
    constants: Constants, sums: StepSums, tau: float, eta: float, delta: float | None = None
) -> Floats:
    """Return Lemma 1's bound on the mean gap, or Theorem 1's on its 1 − `delta` quantile.

    Lemma 1 is [D² + 2.5 L₁²S₂ + (6L₁² + 2L₁L₂D) τS₂ + 2L₁DηS₁ + 6L₁Dα₀τ] / S₁, and
    Theorem 1 adds 8DL₁ √(2τ ln(τ/δ) (S₂ + τα₀)) / S₁. Both need τ = τ(η) ≤ T/2: else NaN.
    """
    d, l1, l2, _ = constants
    first, squares = sums.first_step, sums.squares
    above = d * d + (2.5 * l1 * l1 + (6 * l1 * l1 + 2 * l1 * l2 * d) * tau) * squares
    above += 6 * l1 * d * first * tau
    if delta is not None:
        above += 8 * d * l1 * np.sqrt(2 * tau * math.log(tau / delta) * (squares + tau * first))
    return np.where(tau <= sums.horizons / 2, above / sums.total + 2 * l1 * d * eta, np.nan)


class Best(NamedTuple):
    """At each horizon, the least bound, and the τ and η that give it."""

    values: Floats
    tau: Floats
    eta: Floats


def best_gap_bound(
    constants: Constants,
    sums: StepSums,
    mixing: Iterable[tuple[int, float]],
    delta: float | None = None,
) -> Best:
    """Minimise `gap_bound` over pairs (τ, η), which come in order of growing τ."""
    best = np.full((3, sums.horizons.size), np.nan)
    for tau, eta in mixing:
        # Only η's term falls as τ grows. Once the rest is no better, no later pair can be.
        rest = gap_bound(constants, sums, tau, 0.0, delta)
        if not (np.isfinite(rest) & ~(rest >= best[0])).any():
            break
        values = gap_bound(constants, sums, tau, eta, delta)
        better = np.isfinite(values) & ~(values >= best[0])
        best[0, better], best[1, better], best[2, better] = values[better], tau, eta
    return Best(*best)


class Spectra(NamedTuple):
    """What Theorem 2's orders depend on, in the paper's letters."""

    L: float  # bounds each entry of a feature vector
    d: int
    pi_max: float
    lambda_C: float  # λ is a matrix's greatest eigenvalue, and ν its least
    lambda_M: float
    nu_C: float
    nu_AMA: float  # of AᵀM⁻¹A


def spectra(solution: Solution, m: Floats, largest_entry: float) -> Spectra:
    of_c = np.linalg.eigvalsh(solution.C)
    # The singular values of M^(−½)A keep their accuracy where AᵀM⁻¹A's eigenvalues would not.
    whitened = np.linalg.solve(np.linalg.cholesky(m), solution.A)
    return Spectra(
        L=largest_entry,
        d=len(m),
        pi_max=float(solution.stationary.max()),
        lambda_C=float(of_c[-1]),
        lambda_M=float(np.linalg.eigvalsh(m)[-1]),
        nu_C=float(of_c[0]),
        nu_AMA=float(np.linalg.svdvals(whitened)[-1] ** 2),
    )


def error_order(
    of: Spectra, sums: StepSums, tau: float, on_policy: bool, delta: float | None = None
) -> Floats:
    """Return what Theorem 2 puts inside O(·) for the mean error, or for its 1 − `delta` quantile.

    Each is a factor times √(k (1 + τ) o₁), with √(τ ln(τ/δ)) o₂ added under the root for the
    quantile. On policy k is L²d, and off policy its square.
    """
    size = of.L**2 * of.d
    if on_policy:
        factor, k = size * math.sqrt(of.lambda_M * of.pi_max) / of.nu_C, size
        if delta is None:
            factor *= math.sqrt(of.pi_max)  # the paper prints π_max twice in this one
    else:
        factor, k = math.sqrt(2 * of.lambda_C * of.lambda_M * of.pi_max) / of.nu_AMA, size**2
    deviation = 0.0 if delta is None else math.sqrt(tau * math.log(tau / delta))
    return factor * np.sqrt(k * (1 + tau) * sums.o1 + deviation * sums.o2)
