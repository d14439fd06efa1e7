"""Where a linear learner settles under a constant step, and whether it does."""

from typing import NamedTuple

import numpy as np

from jaxgtd.theory.predictions.moments import ByNode
from jaxgtd.theory.work import CALL, PRODUCT, Budget
from jaxgtd.typing import Floats


class StationaryMoments(NamedTuple):
    second: Floats  # E ΔΔᵀ of the last iterate, over the measured coordinates
    mean: Floats  # E Δ
    variance: Floats  # the limit of T times the covariance of the mean of T iterates


def _deflated(terms: Floats, size: float, mass: Floats) -> Floats:
    """Return I − step, made regular although the step conserves the total probability."""
    step = np.tensordot(size ** np.arange(len(terms), dtype=float), terms, 1)
    return np.eye(len(step)) - step + np.outer(mass / mass.sum(), mass)


def stationary_moments(stepper: ByNode, size: float, budget: Budget) -> StationaryMoments | None:
    """Return the stationary moments, or None if the step is unstable in mean square."""
    measured = stepper.process.measured
    length, nodes, order = stepper.length, stepper.nodes, stepper.size
    cost = stepper.setup_cost + 200 * CALL + length**2 * (25 + PRODUCT * length / 2)
    budget.spend(cost, "the test of stability in mean square")
    corner = np.zeros((nodes, 2, order, order))
    corner[:, 0, -1, -1], corner[:, 1, :-1, :-1] = 1, np.eye(order - 1)
    mass, identity = stepper.packed(corner)
    with np.errstate(all="ignore"):
        system = _deflated(stepper.second, size, mass)
    try:
        found = np.linalg.solve(system, np.column_stack([mass / mass.sum(), identity]))
    except np.linalg.LinAlgError:
        return None
    squares, series = stepper.unpacked(found.T).swapaxes(0, 1)
    # The step keeps matrices positive, so its powers vanish just if (I − step)⁻¹ I is positive.
    if not np.isfinite(found).all() or np.linalg.eigvalsh(series[:, :-1, :-1]).min() < 0.5:
        return None
    mean = squares[:, -1, :measured].sum(axis=0)
    centred = squares[..., :measured] - squares[..., -1:] * mean
    first = _deflated(stepper.first, size, corner[:, 0, -1].ravel())
    lags = np.linalg.solve(first, centred.reshape(-1, measured)).reshape(centred.shape)
    half = (lags - centred / 2)[:, :measured].sum(axis=0)
    return StationaryMoments(squares[:, :measured, :measured].sum(axis=0), mean, half + half.T)


def stable_step(stepper: ByNode, unstable: float, budget: Budget) -> float:
    """Return a step that is stable in mean square, within 10% of one that is not."""
    low, high = unstable / 4, unstable
    while low > 1e-12 * unstable and stationary_moments(stepper, low, budget) is None:
        low, high = low / 4, low
    for _ in range(4):
        middle = (low * high) ** 0.5
        is_stable = stationary_moments(stepper, middle, budget) is not None
        low, high = (middle, high) if is_stable else (low, middle)
    return low
