"""A Python loop over steps, with NumPy batched over runs. Step sizes share a seed's draws."""

from functools import partial

import numpy as np

from benchmarks.timing import Contender
from benchmarks.workloads import ACTIONS, DISCOUNT, POWER, RADIUS, STATES

_dot = partial(np.einsum, "...d,...d->...")


def _project(x):
    squares = _dot(x, x)
    if (outside := squares > RADIUS**2).any():
        x[outside] *= (RADIUS / np.sqrt(squares[outside]))[:, None]


def _begin(workload):
    generator = np.random.default_rng(1)
    mdp, cumulative = workload.mdp, workload.mdp.cumulative

    def move(state, action):
        draws = generator.random((workload.seeds, 1), np.float32)
        return mdp.successors[state, action, (cumulative[state, action] <= draws).sum(-1)]

    zeros = np.zeros((workload.step_sizes, workload.seeds, workload.features), np.float32)
    return generator, move, workload.scales[:, None].astype(np.float32), zeros


def _gtd2(workload, steps):
    mdp, (generator, move, scales, x) = workload.mdp, _begin(workload)
    y, x_sum, y_sum, weight = x.copy(), x.copy(), x.copy(), 0
    state = generator.integers(STATES, size=workload.seeds)
    for t in range(steps):
        action = generator.integers(ACTIONS, size=workload.seeds)
        following = move(state, action)
        alpha, ratio, phi = (
            scales / (t + 1) ** POWER,
            mdp.ratios[state, action],
            mdp.features[state],
        )
        slope = phi - DISCOUNT * mdp.features[following]
        error, guess = mdp.rewards[state, action] - _dot(slope, x), _dot(phi, y)
        x_sum += alpha[..., None] * x
        y_sum += alpha[..., None] * y
        x += (alpha * ratio * guess)[..., None] * slope
        y += (alpha * (ratio * error - guess))[..., None] * phi
        _project(x)
        _project(y)
        state, weight = following, weight + alpha
    return x_sum / weight[..., None]


def _sarsa(workload, steps):
    mdp, (generator, move, scales, x) = workload.mdp, _begin(workload)
    state, action = (generator.integers(n, size=x.shape[:2]) for n in (STATES, ACTIONS))
    for t in range(steps):
        following = move(state, action)
        values = _dot(mdp.features[following], x[:, :, None])
        odds = np.exp(values - values.max(-1, keepdims=True)).cumsum(-1)
        point = generator.random((workload.seeds, 1), np.float32) * odds[..., -1:]
        choice = (odds[..., :-1] <= point).sum(-1)
        ahead = np.take_along_axis(values, choice[..., None], -1)[..., 0]
        phi = mdp.features[state, action]
        error = mdp.rewards[state, action] + DISCOUNT * ahead - _dot(phi, x)
        x += (scales / (t + 1) ** POWER * error)[..., None] * phi
        _project(x)
        state, action = following, choice
    return x


def prepare(workload):
    return Contender(partial({"gtd2": _gtd2, "sarsa": _sarsa}[workload.algorithm], workload))
