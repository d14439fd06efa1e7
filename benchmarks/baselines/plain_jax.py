"""`jit` of nested `vmap` of `scan`, with inverse-CDF draws. Step sizes share a seed's key."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

from benchmarks.recursions import Recursion
from benchmarks.timing import Contender
from benchmarks.workloads import (
    ACTIONS,
    DISCOUNT,
    POWER,
    RADIUS,
    STATES,
    moved_towards,
    new_network,
    value,
)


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
    start = random.randint(first, (), 0, STATES, jnp.int32), zeros, zeros, (zeros, zeros, 0.0)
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


def _move(tables, state, key):
    """Return a uniform action, and the state that it leads to."""
    successors, cumulative, *_ = tables
    u, v = random.uniform(key, (2,))
    action = (u * successors.shape[1]).astype(jnp.int32)
    return action, successors[state, action, jnp.sum(cumulative[state, action] <= v)]


def _q_learning(tables, steps, alpha, key):
    rewards = tables[2]

    def step(carry, t):
        state, q = carry
        action, following = _move(tables, state, random.fold_in(key, t))
        error = rewards[state, action] + DISCOUNT * q[following].max() - q[state, action]
        return (following, q.at[state, action].add(alpha * error)), None

    key, first = random.split(key)
    start = random.randint(first, (), 0, len(rewards)), jnp.zeros(rewards.shape)
    return lax.scan(step, start, jnp.arange(steps))[0][1:]


def _tiles(_, steps, alpha, key):
    def choose(weights, position, velocity, u):
        x = jnp.minimum(((position + 1.2) * (64 / 1.7)).astype(jnp.int32), 63)
        v = jnp.minimum(((velocity + 0.07) * (64 / 0.14)).astype(jnp.int32), 63)
        k = np.arange(8)
        tiles = (k * 9 + ((x + k) >> 3)) * 9 + ((v + 3 * k % 8) >> 3)
        values = weights[tiles].sum(axis=0)
        action = jnp.argmax(jnp.where(values == values.max(), u, -1))
        return tiles, action, values[action]

    def step(carry, t):
        weights, position, velocity, tiles, action = carry
        u = random.uniform(random.fold_in(key, t), (4,))
        velocity = jnp.clip(
            velocity + 0.001 * (action - 1) - 0.0025 * jnp.cos(3 * position), -0.07, 0.07
        )
        position = jnp.maximum(position + velocity, -1.2)
        ended = position >= 0.5
        velocity = jnp.where(ended | (position <= -1.2), 0, velocity)
        position = jnp.where(ended, 0.2 * u[3] - 0.6, position)
        ahead, choice, following = choose(weights, position, velocity, u[:3])
        error = jnp.where(ended, 0, following) - 1 - weights[tiles, action].sum()
        return (
            weights.at[tiles, action].add(alpha * error),
            position,
            velocity,
            ahead,
            choice,
        ), None

    key, first = random.split(key)
    u, weights = random.uniform(first, (4,)), jnp.zeros((8 * 81, 3))
    start = (
        weights,
        0.2 * u[3] - 0.6,
        jnp.zeros(()),
        *choose(weights, 0.2 * u[3] - 0.6, jnp.zeros(()), u[:3])[:2],
    )
    return (lax.scan(step, start, jnp.arange(steps))[0][0].ravel(),)


def _neural(tables, steps, alpha, key):
    rewards, features = tables[2], tables[4]

    def step(carry, t):
        state, network = carry
        action, following = _move(tables, state, random.fold_in(key, t))
        target = rewards[state, action] + DISCOUNT * value(network, features[following])
        return (following, moved_towards(network, features[state], target, alpha)), None

    key, first, second = random.split(key, 3)
    start = random.randint(first, (), 0, STATES), new_network(second, features.shape[1])
    return (value(lax.scan(step, start, jnp.arange(steps))[0][1], jnp.eye(features.shape[1])),)


_RUNS = {
    "gtd2": _gtd2,
    "sarsa": _sarsa,
    "q_learning": _q_learning,
    "tiles": _tiles,
    "neural": _neural,
}


def _recursion(workload):
    """Return `jit` of `scan` of `vmap` of a recursion's own step."""
    recursion, [scale] = workload.recursion, workload.scales.tolist()
    keys = random.split(random.key(1), (2, workload.seeds))

    @partial(jax.jit, static_argnums=0)
    def sweep(steps, keys):
        def step(states, t):
            def one(state, key):
                return recursion.step(state, random.fold_in(key, t), scale / (t + 1.0) ** POWER)

            return jax.vmap(one)(states, keys[1]), None

        states, _ = lax.scan(step, jax.vmap(recursion.init)(keys[0]), jnp.arange(steps))
        return jax.vmap(recursion.estimate)(states)

    compiled = cache(lambda steps: sweep.lower(steps, keys).compile())
    return Contender(lambda steps: np.asarray(compiled(steps)(keys))[None], compiled)


def prepare(workload):
    if isinstance(workload, Recursion):
        return _recursion(workload)
    one, tables, precision = (
        _RUNS[workload.algorithm],
        None,
        partial(jax.enable_x64, workload.dtype == "float64"),
    )
    if one is not _tiles:
        mdp = workload.mdp
        tables = mdp.successors, mdp.cumulative, mdp.rewards, mdp.ratios, mdp.features

    @partial(jax.jit, static_argnums=0)
    def sweep(steps, tables, scales, keys):
        return jax.vmap(jax.vmap(partial(one, tables, steps), (None, 0)), (0, None))(scales, keys)

    with precision():
        keys = random.split(random.key(1), workload.seeds)
        arguments = jax.device_put((tables, workload.scales.astype(workload.dtype), keys))

    @cache
    def compiled(steps):
        with precision():
            return sweep.lower(steps, *arguments).compile()

    def run(steps):
        with precision():
            found = np.asarray(compiled(steps)(*arguments)[0])
        return workload.max_error(found) if one is _q_learning else found

    return Contender(run, compiled)
