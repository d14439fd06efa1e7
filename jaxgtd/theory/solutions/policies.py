"""The built-in policies in NumPy: nothing is compiled, and no code is shared with a simulation."""

from collections.abc import Callable

import numpy as np

from jaxgtd.typing import Floats, Mask

# From weights to [S, A] probabilities, and their [S, A, d] derivatives.
Policy = Callable[[Floats], tuple[Floats, Floats]]


def best_actions(values: Floats, allowed: Mask | bool = True, tolerance: float = 0.0) -> Floats:
    """Return equal probabilities on the largest allowed entries of each row of action values."""
    values = np.where(allowed, values, -np.inf)
    best = values >= values.max(axis=1, keepdims=True) - tolerance
    return best / best.sum(axis=1, keepdims=True)


def soft_actions(values: Floats, inverse_temperature: float, allowed: Mask | bool = True) -> Floats:
    largest = values.max(axis=1, keepdims=True, where=allowed, initial=-np.inf)
    odds = np.exp(inverse_temperature * np.where(allowed, values - largest, 0)) * allowed
    return odds / odds.sum(axis=1, keepdims=True)


def explored(chances: Floats, epsilon: float, allowed: Mask | bool = True) -> Floats:
    """Return `chances` mixed with a share ε of the uniform policy."""
    offered = np.broadcast_to(allowed, chances.shape)
    return (1 - epsilon) * chances + epsilon * offered / offered.sum(axis=1, keepdims=True)


def fixed(features: Floats, chances: Floats) -> Policy:
    return lambda _: (chances, np.zeros(features.shape))


def greedy(features: Floats, allowed: Mask | bool = True) -> Policy:
    return lambda weights: (best_actions(features @ weights, allowed), np.zeros(features.shape))


def softmax(features: Floats, inverse_temperature: float, allowed: Mask | bool = True) -> Policy:
    def policy(weights: Floats) -> tuple[Floats, Floats]:
        chances = soft_actions(features @ weights, inverse_temperature, allowed)
        centred = features - chances[:, None, :] @ features
        return chances, inverse_temperature * chances[..., None] * centred

    return policy


def exploring(policy: Policy, epsilon: float, allowed: Mask | bool = True) -> Policy:
    def mixed(weights: Floats) -> tuple[Floats, Floats]:
        chances, slopes = policy(weights)
        return explored(chances, epsilon, allowed), (1 - epsilon) * slopes

    return mixed if epsilon else policy
