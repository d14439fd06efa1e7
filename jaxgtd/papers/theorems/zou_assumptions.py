"""The assumptions of Zou, Xu and Liang (2019) on SARSA, computed for one problem and policy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxgtd.errors import Unavailable
from jaxgtd.papers.theorems.ergodicity import Ergodicity
from jaxgtd.theory.solutions.control import ControlTheory
from jaxgtd.theory.solutions.solution import RANK_TOLERANCE
from jaxgtd.typing import Floats

ROUNDING = 1 + 1e-9
_EDGE_TOLERANCE = 1e-6


def feature_spread(theory: ControlTheory) -> float:
    """Return Δ, the largest distance between two actions' features in one state."""
    features, allowed = theory.features[theory.states], theory.problem.allowed[theory.states]
    spread = 0.0
    for action in range(features.shape[1]):
        distances = np.linalg.norm(features - features[:, [action]], axis=2)
        spread = distances.max(where=allowed & allowed[:, [action]], initial=spread)
    return float(spread)


@dataclass(frozen=True, eq=False)
class Assumptions:
    """A constant that does not exist raises `Unavailable`, which names what is missing."""

    theory: ControlTheory
    weights: Floats  # θ*
    radius: float | None
    lipschitz: float | None
    find_ergodicity: Callable[[], Ergodicity]

    @cached_property
    def _rewards(self) -> Floats:
        edges = self.theory.problem.edges
        return edges.reward[np.isin(edges.state, self.theory.states)]

    @property
    def max_reward(self) -> float:
        return float(np.abs(self._rewards).max())

    @cached_property
    def feature_norm(self) -> float:
        return float(np.linalg.norm(self.theory.features[self.theory.states], axis=2).max())

    @property
    def R(self) -> float:
        if self.radius is None:
            raise Unavailable("there is no projection: set the algorithm's radius.")
        return self.radius

    @property
    def C(self) -> float:
        if self.lipschitz is None:
            raise Unavailable("the policy has no known Lipschitz constant.")
        return self.lipschitz

    @property
    def G(self) -> float:
        return self.max_reward + 2 * self.R

    @cached_property
    def ergodicity(self) -> Ergodicity:
        return self.find_ergodicity()

    @property
    def actions(self) -> int:
        return self.theory.problem.actions

    @property
    def lam(self) -> float:
        """The paper's λ."""
        return self.G * self.actions * self.ergodicity.sensitivity

    @cached_property
    def w_l(self) -> float:
        """|w_l|: the least eigenvalue of the symmetric part of A at θ*, in jaxgtd's sign."""
        a = self.theory.field(self.weights).A
        values = np.linalg.eigvalsh((a + a.T) / 2)
        return float(values[0]) if abs(values[0]) > RANK_TOLERANCE * values[-1] else 0.0

    @property
    def w_s(self) -> float:
        """Positive just when Assumption 2 holds."""
        return self.w_l - self.C * self.lam

    def _unit_features(self) -> None:
        if self.feature_norm > ROUNDING:
            raise Unavailable(f"features have norm up to {self.feature_norm:.4g}, over 1.")

    def _definite(self) -> None:
        if self.w_l <= 0:
            raise Unavailable("the features are not linearly independent under the limit's policy.")

    def _rewards_are_nonnegative(self) -> None:
        if (least := self._rewards.min()) < 0:
            raise Unavailable(f"rewards go down to {least:.4g}, but must not be negative.")

    def _continuing(self) -> None:
        if self.theory.problem.episodic:
            raise Unavailable("episodes end, but the paper's process goes on for ever.")

    def _inside(self) -> None:
        if (norm := float(np.linalg.norm(self.weights))) > self.R * ROUNDING:
            raise Unavailable(f"θ* has norm {norm:.4g}, outside the ball of radius {self.R:g}.")

    def _smooth(self) -> None:
        if self.w_s <= 0:
            raise Unavailable(
                f"Assumption 2 fails: Cλ = {self.C * self.lam:.4g} is not below {self.w_l:.4g}."
            )

    @cached_property
    def failures(self) -> list[str]:
        """A sentence for each assumption that fails."""
        checks = (
            self._unit_features,
            self._rewards_are_nonnegative,
            self._continuing,
            self._definite,
            self._inside,
            lambda: self.C,
            lambda: self.ergodicity,
            self._smooth,
        )
        found: dict[str, None] = {}
        for check in checks:
            try:
                check()
            except Unavailable as reason:
                found[str(reason)] = None
        return list(found)

    def require(self) -> None:
        if self.failures:
            raise Unavailable("; ".join(text.rstrip(".") for text in self.failures) + ".")

    @property
    def least_scale(self) -> float:
        """Theorem 1 takes the steps g/(t + 1) for any g of at least this, 1/(2 w_s)."""
        self.require()
        return 1 / (2 * self.w_s)

    @property
    def lemma_1_radius(self) -> float:
        """rmax/|w_l|, which ‖θ*‖ cannot exceed."""
        self._unit_features()
        self._definite()
        return self.max_reward / self.w_l

    @property
    def largest_error(self) -> float:
        """The greatest squared error in the ball. A bound above it is vacuous."""
        return (self.R + float(np.linalg.norm(self.weights))) ** 2


def largest_inverse_temperature(at: Callable[[float], Assumptions]) -> float:
    """Return the inverse temperature at which Assumption 2 stops holding, from just below."""
    uniform = at(0.0)
    uniform._definite()
    slope = at(1.0).C * uniform.lam
    if slope == 0:
        return np.inf

    def holds(beta: float) -> bool:
        try:
            return at(beta).w_s > 0
        except Unavailable:
            return False

    # θ*, m and ρ all move with β, and λ jumps, so this guess is only a start for bisection.
    low, high = 0.0, 2 * uniform.w_l / slope
    while holds(high):
        low, high = high, 2 * high
    while high - low > _EDGE_TOLERANCE * high:
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
