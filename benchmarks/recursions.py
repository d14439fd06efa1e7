"""Workloads that are a user's own recursion. Plain JAX runs the very same `init` and `step`."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import random

from benchmarks.workloads import ACTIONS, DISCOUNT, POWER, STATES, Workload

FEATURES = 8
PAYOUTS = np.linspace(0.3, 0.7, 5, dtype=np.float32)
_GARNET = Workload("", "sarsa", FEATURES, seeds=1, step_sizes=1)  # it has features for each action


@dataclass(frozen=True)
class ZapQ:
    """Zap Q-learning (Devraj and Meyn, 2017), with linear features and a uniform behaviour."""

    def init(self, key):
        return random.randint(key, (), 0, STATES), jnp.zeros(FEATURES), -jnp.eye(FEATURES)

    def step(self, state, key, step_size):
        (here, weights, slope), mdp = state, _GARNET.mdp
        tables = mdp.successors, mdp.cumulative, mdp.rewards, mdp.features
        successors, cumulative, rewards, features = map(jnp.asarray, tables)
        u, v = random.uniform(key, (2,))
        action = (u * ACTIONS).astype(jnp.int32)
        following = successors[here, action, jnp.sum(cumulative[here, action] <= v)]
        phi, ahead = features[here, action], features[following]
        change = DISCOUNT * ahead[jnp.argmax(ahead @ weights)] - phi
        error = rewards[here, action] + change @ weights
        slope += step_size**0.85 * (jnp.outer(phi, change) - slope)
        return following, weights - step_size * jnp.linalg.solve(slope, error * phi), slope

    def estimate(self, state):
        return state[1]


@dataclass(frozen=True)
class Thompson:
    """Thompson sampling of Bernoulli arms. The state is each arm's Beta posterior."""

    def init(self, key):
        return jnp.ones(len(PAYOUTS)), jnp.ones(len(PAYOUTS))

    def step(self, state, key, step_size):
        (wins, losses), (first, second) = state, random.split(key)
        arm = jnp.argmax(random.beta(first, wins, losses))
        won = random.bernoulli(second, jnp.asarray(PAYOUTS)[arm])
        pulled = jnp.arange(len(PAYOUTS)) == arm
        return wins + (pulled & won), losses + (pulled & ~won)

    def estimate(self, state):
        return state[0] / (state[0] + state[1])


class Recursion(Workload):
    scales = np.array([0.02])

    @property
    def recursion(self):
        return {"zap": ZapQ, "thompson": Thompson}[self.algorithm]

    @property
    def sections(self):
        return {"recursion": {"name": self.recursion}, "step_size": {"power": POWER}}


RECURSIONS = [
    Recursion("zap", "zap", FEATURES, seeds=1024, step_sizes=1),
    Recursion("thompson", "thompson", len(PAYOUTS), seeds=1024, step_sizes=1),
]
