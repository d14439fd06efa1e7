"""Numba: `prange` over runs, `fastmath`, an inline generator, alias draws with no branch, unsigned
indices, and tabulated step sizes.

Each run counts through SplitMix64 (Steele, Lea and Flood, 2014), from a start of its own.
"""

from functools import lru_cache

import numpy as np

from benchmarks.baselines import Skipped
from benchmarks.baselines.aliases import alias_slots
from benchmarks.timing import Contender
from benchmarks.workloads import (
    ACTIONS,
    DISCOUNT,
    POWER,
    RADIUS,
    STATES,
    SUCCESSORS,
    TABLE_ACTIONS,
    TABLE_SUCCESSORS,
    UNITS,
)

try:
    from numba import njit, prange
except ImportError:
    raise Skipped("numba is not installed") from None

_GAMMA, _RADIUS, _ZERO = np.float32([DISCOUNT, RADIUS, 0])
_inline = njit(fastmath=True, inline="always")


_u = np.uint64  # Numba tests a signed index for being negative
_STRIDE = _u(0x9E3779B97F4A7C15)


@_inline
def _next(counter):
    """Return the generator's next state, and a word."""
    counter += _STRIDE
    word = (counter ^ (counter >> _u(30))) * _u(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> _u(27))) * _u(0x94D049BB133111EB)
    return counter, word ^ (word >> _u(31))


@_inline
def _seeded(seed):
    return _next(_next(_u(seed))[1])


@_inline
def _below(word, count):
    """Return a uniform index, from the word's high half."""
    return (word >> _u(32)) * _u(count) >> _u(32)


@_inline
def _uniform(word):
    """Return a uniform number, from the word's lowest 24 bits."""
    return np.float32(np.int32(word & _u(2**24 - 1))) * np.float32(2**-24)


@_inline
def _draw(slots, row, word):
    """Draw from a row of alias tables with the word's high half, which leaves the low one free."""
    scaled = (word >> _u(32)) * _u(slots.shape[1])
    slot, within = scaled >> _u(32), scaled & _u(2**32 - 1)
    return _u(slots[row, slot, _u(1) + _u(within >= slots[row, slot, 0])])


@_inline
def _normals(counter, size, deviation):
    """Return the generator's next state, and normal numbers (Box and Muller, 1958)."""
    found = np.empty(size, np.float32)
    for i in range(size):
        counter, word = _next(counter)
        radius = np.sqrt(-2 * np.log(1 - _uniform(word >> _u(32))))
        found[i] = deviation * radius * np.cos(2 * np.pi * _uniform(word))
    return counter, found


@_inline
def _project(x, square):
    if square > _RADIUS * _RADIUS:
        factor = _RADIUS / np.sqrt(square)
        for i in range(len(x)):
            x[i] *= factor


@njit(parallel=True, fastmath=True)
def _gtd2(slots, successors, rewards, ratios, features, alphas, seeds):
    size = features.shape[1]
    averages = np.empty((len(alphas) * seeds, 2, size), features.dtype)
    for run in prange(len(averages)):
        counter, word = _seeded(run % seeds)
        state, schedule = _below(word, STATES), alphas[run // seeds]
        x, y = np.zeros(size, features.dtype), np.zeros(size, features.dtype)
        x_sum, y_sum = np.zeros(size, features.dtype), np.zeros(size, features.dtype)
        for alpha in schedule:
            counter, word = _next(counter)
            edge = _draw(slots, state, word)
            action, following = edge // _u(SUCCESSORS), _u(successors[state, edge])
            error, guess = rewards[state, action], _ZERO
            for i in range(size):
                error += (_GAMMA * features[following, i] - features[state, i]) * x[i]
                guess += features[state, i] * y[i]
            x_step = alpha * ratios[state, action] * guess
            y_step = alpha * (ratios[state, action] * error - guess)
            x_square = y_square = _ZERO
            for i in range(size):
                x_sum[i] += alpha * x[i]
                y_sum[i] += alpha * y[i]
                x[i] += x_step * (features[state, i] - _GAMMA * features[following, i])
                y[i] += y_step * features[state, i]
                x_square += x[i] * x[i]
                y_square += y[i] * y[i]
            _project(x, x_square)
            _project(y, y_square)
            state = following
        averages[run, 0], averages[run, 1] = x_sum / schedule.sum(), y_sum / schedule.sum()
    return averages[:, 0]


@njit(parallel=True, fastmath=True)
def _sarsa(slots, successors, rewards, _, features, alphas, seeds):
    size = features.shape[2]
    weights = np.empty((len(alphas) * seeds, size), np.float32)
    for run in prange(len(weights)):
        counter, word = _seeded(run % seeds)
        state, action = _below(word, STATES), _below(word << _u(32), ACTIONS)
        x = np.zeros(size, np.float32)
        values, odds = np.empty(ACTIONS, np.float32), np.empty(ACTIONS, np.float32)
        for alpha in alphas[run // seeds]:
            counter, word = _next(counter)
            branch = _draw(slots, state * _u(ACTIONS) + action, word)
            following = _u(successors[state, action * _u(SUCCESSORS) + branch])
            best, total = np.float32(-1e30), _ZERO
            for a in range(ACTIONS):
                value = _ZERO
                for i in range(size):
                    value += features[following, a, i] * x[i]
                values[a], best = value, max(best, value)
            for a in range(ACTIONS):
                total += np.exp(values[a] - best)
                odds[a] = total
            point, choice = _uniform(word) * total, _u(0)
            for a in range(ACTIONS - 1):
                choice += _u(odds[a] <= point)
            error, square = rewards[state, action] + _GAMMA * values[choice], _ZERO
            for i in range(size):
                error -= features[state, action, i] * x[i]
            for i in range(size):
                x[i] += alpha * error * features[state, action, i]
                square += x[i] * x[i]
            _project(x, square)
            state, action = following, choice
        weights[run] = x
    return weights


@njit(parallel=True, fastmath=True)
def _q_learning(slots, successors, rewards, alphas, seeds, steps):
    tables = np.zeros((len(alphas) * seeds, len(rewards), TABLE_ACTIONS), np.float32)
    for run in prange(len(tables)):
        counter, word = _seeded(run % seeds)
        state, q, alpha = _below(word, len(rewards)), tables[run], alphas[run // seeds]
        for _ in range(steps):
            counter, word = _next(counter)
            edge = _draw(slots, state, word)
            action, following = edge // _u(TABLE_SUCCESSORS), _u(successors[state, edge])
            best = q[following, 0]
            for a in range(1, TABLE_ACTIONS):
                best = max(best, q[following, a])
            q[state, action] += alpha * (rewards[state, action] + _GAMMA * best - q[state, action])
            state = following
    return tables


@_inline
def _choose(weights, position, velocity, tiles, values, word):
    """Fill `tiles`, and return a greedy action, with ties broken at random."""
    x = min(int((position + np.float32(1.2)) * np.float32(64 / 1.7)), 63)
    v = min(int((velocity + np.float32(0.07)) * np.float32(64 / 0.14)), 63)
    values[:] = 0
    for k in range(8):
        tiles[k] = (k * 9 + ((x + k) >> 3)) * 9 + ((v + (3 * k & 7)) >> 3)
        for a in range(3):
            values[a] += weights[tiles[k], a]
    best, ties = _u(0), 1
    for a in (1, 2):
        if values[a] > values[best]:
            best, ties = _u(a), 1
        elif values[a] == values[best]:
            ties += 1
            best = _u(a) if _uniform(word >> _u(20 * a)) * ties < 1 else best
    return best


@njit(parallel=True, fastmath=True)
def _tiles(alpha, seeds, steps):
    found, f = np.zeros((seeds, 8 * 81, 3), np.float32), np.float32
    for run in prange(seeds):
        counter, word = _seeded(run)
        weights, values = found[run], np.empty(3, np.float32)
        tiles, ahead = np.empty(8, np.uint32), np.empty(8, np.uint32)
        position, velocity = f(0.2) * _uniform(word) - f(0.6), _ZERO
        action = _choose(weights, position, velocity, tiles, values, word)
        for _ in range(steps):
            counter, word = _next(counter)
            velocity += f(0.001) * (f(action) - f(1)) - f(0.0025) * np.cos(f(3) * position)
            velocity = min(max(velocity, f(-0.07)), f(0.07))
            position += velocity
            if position <= f(-1.2):
                position, velocity = f(-1.2), _ZERO
            ended = position >= f(0.5)
            if ended:
                position, velocity = f(0.2) * _uniform(word) - f(0.6), _ZERO
            choice = _choose(weights, position, velocity, ahead, values, word)
            error = f(-1) if ended else values[choice] - f(1)
            for k in range(8):
                error -= weights[tiles[k], action]
            for k in range(8):
                weights[tiles[k], action] += alpha * error
                tiles[k] = ahead[k]
            action = choice
    return found


@_inline
def _value(hidden, bias, output, features, active):
    total = _ZERO
    for unit in range(UNITS):
        active[unit] = bias[unit]
    for i in range(len(features)):
        for unit in range(UNITS):
            active[unit] += features[i] * hidden[i, unit]
    for unit in range(UNITS):
        active[unit] = np.tanh(active[unit])
        total += active[unit] * output[unit]
    return total


@njit(parallel=True, fastmath=True)
def _neural(slots, successors, rewards, features, alpha, seeds, steps):
    size = features.shape[1]
    found, units = np.empty((seeds, size), np.float32), np.eye(size, dtype=np.float32)
    for run in prange(seeds):
        counter, word = _seeded(run)
        counter, drawn = _normals(counter, size * UNITS, size**-0.5)
        counter, output = _normals(counter, UNITS, UNITS**-0.5)
        hidden = drawn.reshape(size, UNITS)
        bias, active = np.zeros(UNITS, np.float32), np.empty(UNITS, np.float32)
        state = _below(word, STATES)
        for _ in range(steps):
            counter, word = _next(counter)
            edge = _draw(slots, state, word)
            following = _u(successors[state, edge])
            target = rewards[state, edge // _u(SUCCESSORS)]
            target += _GAMMA * _value(hidden, bias, output, features[following], active)
            step = alpha * (target - _value(hidden, bias, output, features[state], active))
            for unit in range(UNITS):
                back = step * output[unit] * (np.float32(1) - active[unit] * active[unit])
                output[unit] += step * active[unit]
                bias[unit] += back
                active[unit] = back
            for i in range(size):
                for unit in range(UNITS):
                    hidden[i, unit] += features[state, i] * active[unit]
            state = following
        for i in range(size):
            found[run, i] = _value(hidden, bias, output, units[i], active)
    return found


def prepare(workload):
    kind, seeds, scales = workload.algorithm, workload.seeds, workload.scales.astype(workload.dtype)
    if kind == "tiles":
        return Contender(lambda steps: _tiles(scales[0], seeds, steps).reshape(1, seeds, -1))
    mdp = workload.mdp
    # SARSA draws a successor of its own action. The others draw both at once.
    slots = alias_slots(
        mdp.chances.reshape(-1, SUCCESSORS) if kind == "sarsa" else mdp.edge_chances
    )
    tables = slots, mdp.successors.reshape(workload.states, -1).astype(np.uint32), mdp.rewards

    @lru_cache(maxsize=1)
    def step_sizes(steps):
        if kind in ("gtd2", "sarsa"):
            return np.outer(scales, np.arange(1, steps + 1) ** -POWER).astype(workload.dtype)

    def run(steps):
        if kind == "q_learning":
            return workload.max_error(_q_learning(*tables, scales, seeds, steps))
        if kind == "neural":
            return _neural(*tables, mdp.features, scales[0], seeds, steps)
        loop = _gtd2 if kind == "gtd2" else _sarsa
        return loop(*tables, mdp.ratios, mdp.features, step_sizes(steps), seeds)

    return Contender(lambda steps: run(steps).reshape(len(scales), seeds, -1), step_sizes)
