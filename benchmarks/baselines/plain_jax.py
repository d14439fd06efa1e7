"""`jit` of nested `vmap` of `scan`, with inverse-CDF draws. Step sizes share a seed's key."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

from benchmarks.timing import Contender
from benchmarks.workloads import ACTIONS, DISCOUNT, POWER, RADIUS, STATES


def _project(x):
    return x * jnp.minimum(1, RADIUS / jnp.linalg.norm(x))


def _gtd2(tables, steps, scale, key):
    successors, cumulative, rewards, ratios, features = tables

    def step(carry, t):
        state, x, y, sums = carry
        u, v = random.uniform(random.fold_in(key, t), (2,))
        action = (u * ACTIONS).astype(jnp.int32)
        following = successors[state, action, jnp.sum(cumulative[state, action] <= v)]
        alpha, ratio, phi = scale / (t + 1.0) ** POWER, ratios[state, action], features[state]
        slope = phi - DISCOUNT * features[following]
        error, guess = rewards[state, action] - slope @ x, phi @ y
        sums = sums[0] + alpha * x, sums[1] + alpha * y, sums[2] + alpha
        x = _project(x + alpha * ratio * guess * slope)
        y = _project(y + alpha * (ratio * error - guess) * phi)
        return (following, x, y, sums), None

    key, first = random.split(key)
    zeros = jnp.zeros(features.shape[-1])
    start = random.randint(first, (), 0, STATES), zeros, zeros, (zeros, zeros, 0.0)
    x, y, weight = lax.scan(step, start, jnp.arange(steps))[0][-1]
    return x / weight, y / weight


def _sarsa(tables, steps, scale, key):
    successors, cumulative, rewards, _, features = tables

    def step(carry, t):
        state, action, x = carry
        u, v = random.uniform(random.fold_in(key, t), (2,))
        following = successors[state, action, jnp.sum(cumulative[state, action] <= v)]
        values = features[following] @ x
        choice = jnp.sum(jnp.cumsum(jax.nn.softmax(values))[:-1] <= u)
        phi = features[state, action]
        error = rewards[state, action] + DISCOUNT * values[choice] - phi @ x
        return (following, choice, _project(x + scale / (t + 1.0) ** POWER * error * phi)), None

    key, first = random.split(key)
    state, action = random.randint(first, (2,), 0, jnp.array([STATES, ACTIONS]))
    start = state, action, jnp.zeros(features.shape[-1])
    return lax.scan(step, start, jnp.arange(steps))[0][-1:]


def prepare(workload):
    mdp, one = workload.mdp, {"gtd2": _gtd2, "sarsa": _sarsa}[workload.algorithm]
    tables = jax.device_put((mdp.successors, mdp.cumulative, mdp.rewards, mdp.ratios, mdp.features))
    keys = random.split(random.key(1), workload.seeds)

    @partial(jax.jit, static_argnums=0)
    def sweep(steps, tables, scales, keys):
        return jax.vmap(jax.vmap(partial(one, tables, steps), (None, 0)), (0, None))(scales, keys)

    arguments = tables, workload.scales.astype(np.float32), keys
    compiled = cache(lambda steps: sweep.lower(steps, *arguments).compile())
    return Contender(lambda steps: np.asarray(compiled(steps)(*arguments)[0]), compiled)
