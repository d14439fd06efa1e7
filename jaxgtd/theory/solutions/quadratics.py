"""The largest value of gᵀy − ½ yᵀMy over a ball, a box or all space, for many g at once."""

import numpy as np

from jaxgtd.problems.saddle import Ball, Box, Domain
from jaxgtd.typing import Floats

NEWTON_STEPS = 50
SWEEPS = 10_000


def _dots(left: Floats, right: Floats) -> Floats:
    return np.einsum("ij,ij->i", left, right)


class Concave:
    """The quadratics that share one positive semi-definite M."""

    def __init__(self, matrix: Floats) -> None:
        self.matrix = matrix
        curvatures, self.axes = np.linalg.eigh(matrix)
        self.curvatures = np.where(curvatures > 1e-13 * curvatures[-1], curvatures, 0.0)

    def bend(self, points: Floats) -> Floats:
        """Return ½ yᵀMy for each row y."""
        return _dots(points @ self.matrix, points) / 2

    def maximum(self, slopes: Floats, domain: Domain) -> Floats:
        """Return the maximum for each row g of `slopes`."""
        if isinstance(domain, Box):
            return self._in_box(slopes, domain)
        turned = slopes @ self.axes
        if isinstance(domain, Ball):
            return self._in_ball(turned, domain.radius)
        with np.errstate(divide="ignore"):
            return (turned**2 / np.where(turned == 0, 1, self.curvatures)).sum(axis=1) / 2

    def _in_ball(self, turned: Floats, radius: float) -> Floats:
        """Minimise the dual ½ Σ g²/(m + μ) + ½ μR² over μ ≥ 0 (Moré and Sorensen, 1983)."""
        # No coordinate of the maximiser exceeds R, so this μ is at or below the root, from where
        # Newton's method on 1/‖y‖ rises to it without overshooting.
        floor = np.maximum(self.curvatures, 1e-150)
        shift = np.maximum(0, (np.abs(turned) / radius - floor).max(axis=1))
        values = np.empty(len(turned))
        active = np.arange(len(turned))
        for _ in range(NEWTON_STEPS):
            slopes, scale = turned[active], floor + shift[active, None]
            point = slopes / scale
            values[active] = (_dots(slopes, point) + shift[active] * radius * radius) / 2
            squared = _dots(point, point)
            outside = np.sqrt(squared) > radius * (1 + 1e-10)
            active, point, scale, squared = (a[outside] for a in (active, point, scale, squared))
            if not active.size:
                break
            bend = _dots(point, point / scale)
            shift[active] += (np.sqrt(squared) / radius - 1) * squared / bend
        return values

    def _in_box(self, slopes: Floats, box: Box) -> Floats:
        """Maximise one coordinate at a time, until no move within the box can gain."""
        low, high = (np.broadcast_to(end, slopes.shape[1:]) for end in (box.low, box.high))
        point = np.clip(np.zeros_like(slopes), low, high)
        diagonal = np.maximum(np.diag(self.matrix), 1e-150)
        for _ in range(SWEEPS):
            for i, row in enumerate(self.matrix):
                moved = point[:, i] + (slopes[:, i] - point @ row) / diagonal[i]
                point[:, i] = np.clip(moved, low[i], high[i])
            gradient = slopes - point @ self.matrix
            gain = np.maximum(gradient * (low - point), gradient * (high - point)).sum(axis=1)
            if not (gain > 1e-12 * (1 + np.abs(slopes * point).sum(axis=1))).any():
                break
        return ((slopes + gradient) * point).sum(axis=1) / 2
