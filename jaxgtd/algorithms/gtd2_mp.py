"""GTD2 with a mirror-prox step."""

from dataclasses import dataclass
from typing import ClassVar

from jaxgtd.algorithms.base import PLAIN_STEPS, State, TDFamily
from jaxgtd.algorithms.protocols import Theory
from jaxgtd.algorithms.two_vectors import TwoVectors
from jaxgtd.errors import InputError
from jaxgtd.kernels.gradient_td import Pair, gtd2_increments
from jaxgtd.kernels.transition import Scalar, Transition


@dataclass(frozen=True, kw_only=True)
class GTD2MP(TwoVectors, TDFamily):
    """Takes GTD2's direction at a midpoint one step on, for the same sample (Liu et al., 2015)."""

    declared_theory = Theory(linear_form=TwoVectors.descent_ascent_form, extragradient=True)
    takes_sparse_features = PLAIN_STEPS
    seeks_saddle_point: ClassVar[bool] = True

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: Scalar
    ) -> Pair:
        ahead = gtd2_increments(state.weights, state.auxiliary, transition, alpha, beta)
        midpoint = self._moved(state.weights, ahead[0]), self._moved(state.auxiliary, ahead[1])
        return gtd2_increments(*midpoint, transition, alpha, beta)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.optimizer is not None:
            raise InputError("gtd2_mp takes no optimizer: its midpoint needs a plain step.")
