"""Workloads that are a user's own recursion. Plain JAX runs the very same `init` and `step`."""

from dataclasses import dataclass
from itertools import pairwise

import jax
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


@dataclass(frozen=True)
class Regression:
    """SGD on a network with two hidden layers of 64 units. Its estimate is a few predictions."""

    batch: int

    def init(self, key):
        shapes = zip(random.split(key, 3), pairwise((FEATURES, 64, 64, 1)), strict=True)
        return [
            (random.normal(k, shape) / shape[0] ** 0.5, jnp.zeros(shape[1])) for k, shape in shapes
        ]

    def predict(self, layers, x):
        for weights, bias in layers[:-1]:
            x = jnp.tanh(x @ weights + bias)
        return (x @ layers[-1][0] + layers[-1][1])[:, 0]

    def step(self, state, key, step_size):
        x = random.uniform(key, (self.batch, FEATURES), minval=-1)
        gradient = jax.grad(lambda w: jnp.mean((self.predict(w, x) - jnp.sin(x.sum(1))) ** 2))(
            state
        )
        return jax.tree.map(lambda w, g: w - step_size * g, state, gradient)

    def estimate(self, state):
        return self.predict(state, jnp.eye(FEATURES))


@dataclass(frozen=True)
class Recursion(Workload):
    recursion: object = None

    scales = np.array([0.02])

    @property
    def sections(self):
        return {"recursion": self.recursion, "step_size": {"power": POWER}}


# These show where the speed-up ends: `auto` gives them to the xla engine.
NETWORKS = [
    Recursion("mlp", "", FEATURES, seeds=256, step_sizes=1, recursion=Regression(batch=32)),
    Recursion("mlp, one sample", "", FEATURES, seeds=256, step_sizes=1, recursion=Regression(1)),
]
RECURSIONS = [
    Recursion("zap", "", FEATURES, seeds=1024, step_sizes=1, recursion=ZapQ()),
    Recursion("thompson", "", len(PAYOUTS), seeds=1024, step_sizes=1, recursion=Thompson()),
    *NETWORKS,
]
