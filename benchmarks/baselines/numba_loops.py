"""Numba: `prange` over runs, `fastmath`, float32, alias tables and tabulated step sizes."""

import numpy as np

from benchmarks.baselines import Skipped
from benchmarks.baselines.aliases import alias_tables, behaviour_tables
from benchmarks.timing import Contender
from benchmarks.workloads import ACTIONS, DISCOUNT, POWER, RADIUS, STATES, SUCCESSORS

try:
    from numba import njit, prange
except ImportError:
    raise Skipped("numba is not installed") from None

_GAMMA, _RADIUS, _ZERO = np.float32([DISCOUNT, RADIUS, 0])
_inline = njit(fastmath=True, inline="always")


@_inline
def _draw(keep, other, row):
    point = np.random.random() * keep.shape[1]  # noqa: NPY002 (Numba's has a state for each thread)
    slot = int(point)
    return slot if point - slot < keep[row, slot] else other[row, slot]


@_inline
def _project(x, square):
    if square > _RADIUS * _RADIUS:
        factor = _RADIUS / np.sqrt(square)
        for i in range(len(x)):
            x[i] *= factor


@njit(parallel=True, fastmath=True)
def _gtd2(keep, other, successors, rewards, ratios, features, alphas, seeds):
    size = features.shape[1]
    averages = np.empty((len(alphas) * seeds, 2, size), np.float32)
    for run in prange(len(averages)):
        np.random.seed(run % seeds)  # noqa: NPY002
        state, schedule = int(np.random.random() * STATES), alphas[run // seeds]  # noqa: NPY002
        x, y = np.zeros(size, np.float32), np.zeros(size, np.float32)
        x_sum, y_sum = np.zeros(size, np.float32), np.zeros(size, np.float32)
        for alpha in schedule:
            edge = _draw(keep, other, state)
            action, following = edge // SUCCESSORS, successors[state, edge]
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
def _sarsa(keep, other, successors, rewards, _, features, alphas, seeds):
    size = features.shape[2]
    weights = np.empty((len(alphas) * seeds, size), np.float32)
    for run in prange(len(weights)):
        np.random.seed(run % seeds)  # noqa: NPY002
        state, action = divmod(int(np.random.random() * STATES * ACTIONS), ACTIONS)  # noqa: NPY002
        x = np.zeros(size, np.float32)
        values, odds = np.empty(ACTIONS, np.float32), np.empty(ACTIONS, np.float32)
        for alpha in alphas[run // seeds]:
            following = successors[
                state, action * SUCCESSORS + _draw(keep, other, state * ACTIONS + action)
            ]
            best, total = np.float32(-1e30), _ZERO
            for a in range(ACTIONS):
                value = _ZERO
                for i in range(size):
                    value += features[following, a, i] * x[i]
                values[a], best = value, max(best, value)
            for a in range(ACTIONS):
                total += np.exp(values[a] - best)
                odds[a] = total
            point, choice = np.random.random() * total, 0  # noqa: NPY002
            for a in range(ACTIONS - 1):
                choice += odds[a] <= point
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


def prepare(workload):
    mdp = workload.mdp
    if workload.algorithm == "gtd2":
        loop, laws = _gtd2, behaviour_tables(mdp)
    else:
        loop, laws = _sarsa, alias_tables(mdp.chances.reshape(-1, SUCCESSORS))
    tables = *laws, mdp.successors.reshape(STATES, -1), mdp.rewards, mdp.ratios, mdp.features

    def run(steps):
        alphas = np.outer(workload.scales, np.arange(1, steps + 1) ** -POWER).astype(np.float32)
        return loop(*tables, alphas, workload.seeds).reshape(len(alphas), workload.seeds, -1)

    return Contender(run)
