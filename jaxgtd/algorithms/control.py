"""The base of learners that choose their own actions."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from jax import Array

from jaxgtd import kernels
from jaxgtd.algorithms.base import Incremental, State
from jaxgtd.kernels.td import td_increment
from jaxgtd.kernels.transition import Scalar, Transition, dot
from jaxgtd.values import choice, number, settle

POLICIES: dict[str, Callable[..., Array]] = {
    "softmax": kernels.softmax_policy,
    "epsilon_softmax": kernels.epsilon_softmax_policy,
    "mellowmax": kernels.mellowmax_policy,
    "epsilon_greedy": kernels.epsilon_greedy_policy,
    "greedy": kernels.greedy_policy,
}
# Acts by the problem's own fixed behaviour, whatever the weights.
BEHAVIOUR = "behaviour"
_POLICY_SETTINGS = ("inverse_temperature", "epsilon", "omega")


@dataclass(frozen=True, kw_only=True)
class Control(Incremental):
    """`policy` is a name, or any function from action values to probabilities."""

    policy: str | Callable[[Array], Array] = "softmax"
    inverse_temperature: float = 1.0
    epsilon: float = 0.1
    omega: float = 1.0

    # Whose value the update looks ahead to: the "sampled" next action's, the "expected" one
    # under the policy, or the "greedy" one's.
    bootstrap: ClassVar[str] = "sampled"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.policy):
            settle(self, policy=choice("policy", self.policy, [*POLICIES, BEHAVIOUR]))
        settle(
            self,
            inverse_temperature=number("inverse_temperature", self.inverse_temperature, least=0),
            epsilon=number("epsilon", self.epsilon, least=0, most=1),
            omega=number("omega", self.omega, above=0),
        )

    def _policy_settings(self) -> list[str]:
        if callable(self.policy) or self.policy == BEHAVIOUR:
            return []
        return list(inspect.signature(POLICIES[self.policy]).parameters)[1:]

    def _unused(self) -> set[str]:
        """Return the settings that this policy ignores."""
        return set(_POLICY_SETTINGS) - set(self._policy_settings())

    def _acting_weights(self, state: State) -> Array:
        return state.weights

    def act(self, state: State, action_features: Array, behaviour: Array) -> Array:
        """Return the [A] probabilities, given a state's [A, d] features and fixed behaviour."""
        values = dot(action_features, self._acting_weights(state)[None])
        if callable(self.policy):
            return self.policy(values)
        if self.policy == BEHAVIOUR:
            return behaviour
        return POLICIES[self.policy](values, *(getattr(self, n) for n in self._policy_settings()))

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: Scalar
    ) -> tuple[Array, Array | None]:
        return td_increment(state.weights, transition._replace(ratio=1.0), alpha), None

    def _lipschitz(self, feature_spread: float) -> float | None:
        """Return the policy's Lipschitz constant in the weights, or None if none is known."""
        if callable(self.policy):
            stated = getattr(self.policy, "lipschitz", None)
            return None if stated is None else float(stated(feature_spread))
        softmax = float(kernels.softmax_lipschitz(self.inverse_temperature, feature_spread))
        known = {
            "softmax": softmax,
            "epsilon_softmax": (1 - self.epsilon) * softmax,
            BEHAVIOUR: 0.0,
        }
        return known.get(self.policy)
