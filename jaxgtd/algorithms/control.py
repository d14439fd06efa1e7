"""The base of learners that choose their own actions."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxgtd import kernels
from jaxgtd.algorithms.base import PLAIN_STEPS, Incremental, State
from jaxgtd.algorithms.step_size import StepSize
from jaxgtd.errors import is_ours
from jaxgtd.kernels.td import td_increment
from jaxgtd.kernels.transition import Scalar, Transition, Vector, dot
from jaxgtd.values import choice, number, set_fields

POLICIES: dict[str, Callable[..., Array]] = {
    "softmax": kernels.softmax_policy,
    "epsilon_softmax": kernels.epsilon_softmax_policy,
    "mellowmax": kernels.mellowmax_policy,
    "epsilon_greedy": kernels.epsilon_greedy_policy,
    "greedy": kernels.greedy_policy,
}
# Acts by the problem's own fixed behaviour, whatever the weights.
BEHAVIOUR = "behaviour"
_POLICY_SETTINGS = {
    "inverse_temperature": {"least": 0},
    "epsilon": {"least": 0, "most": 1},
    "omega": {"above": 0},
}
# The methods that choose an action, and are no part of the update.
ACTING = ("act", "policy_probabilities", "_policy_settings", "_acting_weights")


class NamedPolicy(NamedTuple):
    name: str
    inverse_temperature: float
    epsilon: float  # 0 if it does not explore


@dataclass(frozen=True, kw_only=True)
class IncrementalControl(Incremental):
    """`policy` is a name, or any function from action values to probabilities.

    Each of the policy's settings is a number, or a `StepSize` for one that changes with time.
    """

    policy: str | Callable[[Array], Array] = "softmax"
    inverse_temperature: float = 1.0
    epsilon: float = 0.1
    omega: float = 1.0

    # Whose value the update looks ahead to: the "sampled" next action's, the "expected" one
    # under the policy, or the "greedy" one's.
    bootstrap: ClassVar[str] = "sampled"
    takes_sparse_features = PLAIN_STEPS

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.policy):
            set_fields(self, policy=choice("policy", self.policy, [*POLICIES, BEHAVIOUR]))
        for name, ends in _POLICY_SETTINGS.items():
            if isinstance(value := getattr(self, name), StepSize):
                number(f"{name} at the first step", value(jnp.int32(0)), **ends)
            else:
                set_fields(self, **{name: number(name, value, **ends)})

    def _policy_settings(self) -> list[str]:
        if callable(self.policy) or self.policy == BEHAVIOUR:
            return []
        return list(inspect.signature(POLICIES[self.policy]).parameters)[1:]

    @property
    def unused_settings(self) -> set[str]:
        """The settings that this policy ignores."""
        return set(_POLICY_SETTINGS) - set(self._policy_settings())

    def named_policy(self) -> NamedPolicy | None:
        """Return the built-in policy that acts, unless a function or a subclass takes its place."""
        acting = ["act"] if self.policy == BEHAVIOUR else ACTING
        if callable(self.policy) or not all(is_ours(getattr(self, name)) for name in acting):
            return None
        used = self._policy_settings()
        beta = self.inverse_temperature if "inverse_temperature" in used else 1.0
        return NamedPolicy(self.policy, beta, self.epsilon if "epsilon" in used else 0.0)

    def _acting_weights(self, state: State) -> Array:
        return state.weights

    def policy_probabilities(self, action_values: Array, allowed: Array | None) -> Array:
        if callable(self.policy):
            return self.policy(action_values)
        if allowed is not None:
            action_values = jnp.where(allowed, action_values, -jnp.inf)
        settings = (getattr(self, name) for name in self._policy_settings())
        return POLICIES[self.policy](action_values, *settings)

    def act(
        self, state: State, action_features: Vector, behaviour: Array, allowed: Array | None = None
    ) -> Array:
        """Return the [A] probabilities, given a state's [A, d] features and fixed behaviour."""
        if self.policy == BEHAVIOUR:
            return behaviour
        return self.policy_probabilities(dot(action_features, self._acting_weights(state)), allowed)

    def _increments(
        self, state: State, transition: Transition, alpha: Scalar, beta: Scalar
    ) -> tuple[Array, Array | None]:
        return td_increment(state.weights, transition._replace(ratio=1.0), alpha), None

    def lipschitz(self, feature_spread: float) -> float | None:
        """Return the policy's Lipschitz constant in the weights, or None if none is known."""
        if callable(self.policy):
            stated = getattr(self.policy, "lipschitz", None)
            return None if stated is None else float(stated(feature_spread))
        if type(self).policy_probabilities is not IncrementalControl.policy_probabilities:
            return None
        softmax = float(kernels.softmax_lipschitz(self.inverse_temperature, feature_spread))
        known = {
            "softmax": softmax,
            "epsilon_softmax": (1 - self.epsilon) * softmax,
            BEHAVIOUR: 0.0,
        }
        return known.get(self.policy)
