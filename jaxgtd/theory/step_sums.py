"""The sums of a schedule's step sizes, which the bounds on a weighted average are made of."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import exprel

from jaxgtd.errors import Unavailable

Floats = np.ndarray  # not the alias in `problems`, which would load JAX into `analysis`

_CHUNK = 2**16
_LONGEST = 10**8


class StepSums(NamedTuple):
    """Over the first T step sizes, for each horizon T. They are NaN where T is 0."""

    horizons: Floats
    first_step: float
    total: Floats  # S₁ = Σα
    squares: Floats  # S₂ = Σα²
    grows: bool  # whether any step size exceeds the one before

    @property
    def o1(self) -> Floats:
        return self.squares / self.total

    @property
    def o2(self) -> Floats:
        return np.sqrt(self.squares) / self.total


def summed(schedule: Callable[[np.ndarray], Floats], horizons: Floats) -> StepSums:
    """Sum any schedule, a function of an array of t = 0, 1, ..., term by term."""
    counts = np.asarray(horizons, np.int64)
    if (longest := max(int(counts.max()), 1)) > _LONGEST:
        raise Unavailable(f"a schedule of your own is summed to {_LONGEST:,} steps at most.")
    sums, before = np.full((2, counts.size), np.nan), np.zeros((2, 1))
    first, last, grows = np.nan, np.inf, False
    for start in range(0, longest, _CHUNK):
        sizes = schedule(np.arange(start, min(start + _CHUNK, longest)))
        if not (np.isfinite(sizes) & (sizes >= 0)).all():
            raise Unavailable("the step sizes must be finite and not negative.")
        first = sizes[0] if start == 0 else first
        # A library's schedule may round in float32, which is no growth.
        grows |= bool((sizes > np.append(last, sizes[:-1]) * (1 + 1e-6)).any())
        running = before + np.cumsum([sizes, sizes**2], axis=1)
        inside = (counts > start) & (counts <= start + _CHUNK)
        sums[:, inside] = running[:, counts[inside] - start - 1]
        before, last = running[:, -1:], sizes[-1]
    total, squares = np.where(sums[0] > 0, sums, np.nan)
    return StepSums(counts.astype(float), float(first), total, squares, grows)


def power_law(scale: float, power: float, offset: float, horizons: Floats) -> StepSums:
    """Sum scale / (t + offset)^power, at any horizon."""
    head = summed(lambda t: scale * (t + offset) ** -power, np.minimum(horizons, _CHUNK))
    # Past the first terms, the midpoint rule's integral is the sum to 10 digits.
    edge = _CHUNK + offset - 0.5
    span = np.log1p(np.maximum(horizons - _CHUNK, 0) / edge)
    total, squares = (
        (scale * edge**-power) ** k * edge * span * exprel((1 - k * power) * span) for k in (1, 2)
    )
    return head._replace(
        horizons=horizons, total=head.total + total, squares=head.squares + squares
    )
