"""The built-in policies in NumPy: nothing is compiled, and no code is shared with a simulation."""

from collections.abc import Callable

import numpy as np

from jaxgtd.problems.arrays import Floats

# From weights to [S, A] probabilities, and their [S, A, d] derivatives.
Policy = Callable[[Floats], tuple[Floats, Floats]]


def best_actions(values: Floats) -> Floats:
    """Return equal probabilities on the largest of each row of action values."""
    best = values == values.max(axis=1, keepdims=True)
    return best / best.sum(axis=1, keepdims=True)


def greedy(features: Floats) -> Policy:
    return lambda weights: (best_actions(features @ weights), np.zeros(features.shape))


def softmax(features: Floats, inverse_temperature: float) -> Policy:
    def policy(weights: Floats) -> tuple[Floats, Floats]:
        values = features @ weights
        odds = np.exp(inverse_temperature * (values - values.max(axis=1, keepdims=True)))
        chances = odds / odds.sum(axis=1, keepdims=True)
        centred = features - chances[:, None, :] @ features
        return chances, inverse_temperature * chances[..., None] * centred

    return policy


def exploring(policy: Policy, epsilon: float) -> Policy:
    """Return `policy` mixed with a share ε of the uniform one."""

    def mixed(weights: Floats) -> tuple[Floats, Floats]:
        chances, slopes = policy(weights)
        return (1 - epsilon) * chances + epsilon / chances.shape[1], (1 - epsilon) * slopes

    return mixed if epsilon else policy
