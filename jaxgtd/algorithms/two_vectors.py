"""The base of learners with a second weight vector, and their linear form."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgtd.algorithms.base import Incremental, State
from jaxgtd.algorithms.step_size import StepSize
from jaxgtd.errors import InputError
from jaxgtd.kernels import Transition
from jaxgtd.kernels.transition import Scalar
from jaxgtd.values import number, settle, shown

Matrices = tuple[np.ndarray, np.ndarray]


def td_matrices(transition: Transition) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return Â = ρ φ (φ − γφ')ᵀ, b̂ = ρ r φ and Ĉ = φ φᵀ, in NumPy."""
    features, reward, discount, next_features, ratio = map(np.asarray, transition)
    return (
        ratio * np.outer(features, features - discount * next_features),
        ratio * reward * features,
        np.outer(features, features),
    )


@dataclass(frozen=True, kw_only=True)
class TwoVectors(Incremental):
    """The second vector's step is `step_ratio` times the first's, or follows its own schedule."""

    step_ratio: float = 1.0
    second_step_size: StepSize | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, step_ratio=number("step_ratio", self.step_ratio, least=0))
        if self.second_step_size is None:
            return
        if not isinstance(self.second_step_size, StepSize):
            raise InputError(
                f"second_step_size must be a StepSize, not {shown(self.second_step_size)}."
            )
        if self.step_ratio != 1:
            raise InputError("step_ratio and second_step_size both set the second step. Keep one.")

    def _start(self, weights: Array) -> State:
        updates = None if self.second_step_size is None else jnp.zeros((), jnp.int32)
        state = super()._start(weights)
        return state._replace(auxiliary=jnp.zeros_like(weights), updates=updates)

    def _step_sizes(self, state: State, step_size: Scalar) -> tuple[Scalar, Any]:
        if self.second_step_size is None:
            return step_size, self.step_ratio * step_size
        return step_size, self.second_step_size(state.updates)

    def auxiliary(self, state: State) -> Array:
        return state.auxiliary

    def auxiliary_matrix(self, covariance: np.ndarray) -> np.ndarray:
        """Return M, given C or a sample of it: the second vector tracks M⁻¹(b − Aθ)."""
        return covariance

    def _stacked(
        self, transition: Transition, first_rows: np.ndarray, first: np.ndarray
    ) -> Matrices:
        """Complete the rows for θ with those for h, which follows b̂ − Âθ − M̂h."""
        a, b, c = td_matrices(transition)
        second_rows = self.step_ratio * np.hstack([a, self.auxiliary_matrix(c)])
        return np.vstack([first_rows, second_rows]), np.concatenate([first, self.step_ratio * b])


@dataclass(frozen=True, kw_only=True)
class DescentAscent(TwoVectors):
    """Learners that seek the saddle point of ⟨b − Ax, y⟩ − ½ yᵀMy, and so have a gap."""

    def sample_matrices(self, transition: Transition) -> Matrices:
        """Return (Â, b̂) such that z = (θ, h) moves by α (b̂ − Âz)."""
        a, b, _ = td_matrices(transition)
        return self._stacked(transition, np.hstack([np.zeros_like(a), -a.T]), np.zeros_like(b))
