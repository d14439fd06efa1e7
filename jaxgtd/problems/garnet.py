"""Random Garnet problems (Archibald, McKinnon and Thomas, 1995)."""

import numpy as np

from jaxgtd import limits
from jaxgtd.problems.arrays import check_size
from jaxgtd.problems.edges import checked_sizes
from jaxgtd.typing import Floats, Ints
from jaxgtd.values import canonical, count, flag


def _distinct(random: np.random.RandomState, rows: int, size: int, among: int) -> Ints:
    """Return a uniform subset in each row, by Floyd's method: memory is rows × size."""
    chosen = np.empty((rows, size), np.int64)
    for column, top in enumerate(range(among - size, among)):
        draw = random.randint(0, top + 1, rows, np.int64)
        taken = (chosen[:, :column] == draw[:, None]).any(axis=1)
        chosen[:, column] = np.where(taken, top, draw)
    return chosen


def _unit_rows(random: np.random.RandomState, *shape: int) -> Floats:
    check_size("features", *shape)
    rows = random.standard_normal(shape)
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def garnet(
    states: int = 100,
    actions: int = 4,
    successors: int = 5,
    features: int | str = 16,
    instance: int = 0,
    off_policy: bool = False,
    discount: float = 0.9,
) -> dict[str, object]:
    """A random MDP with rewards uniform on [0, 1], and "tabular" or random unit features."""
    states = count("states", states, most=limits.STATES)
    actions = count("actions", actions, most=limits.ACTIONS)
    successors = count("successors", successors, most=min(states, 1000))
    tabular = isinstance(features, str) and canonical(features) == "tabular"
    size = 0 if tabular else count("features", features, most=limits.FEATURES)
    instance = count("instance", instance, least=0, most=2**32 - 1)
    pairs = states * actions
    checked_sizes(states, actions, pairs * successors)
    # RandomState's streams never change between NumPy versions, so neither does an instance.
    # Each part has its own, so that the number of features leaves the MDP as it is.
    moves, by_state, by_pair, policy = (np.random.RandomState([instance, i]) for i in range(4))
    cuts = np.sort(moves.random_sample((pairs, successors - 1)), axis=1)
    columns = (
        *np.divmod(np.arange(pairs).repeat(successors), actions),
        _distinct(moves, pairs, successors, states).ravel(),
        np.diff(cuts, axis=1, prepend=0, append=1).ravel(),
    )
    keys = {
        "edges": np.stack(columns, axis=1),
        "rewards": moves.random_sample((states, actions)),
        "discount": discount,
    }
    if not tabular:
        keys["features"] = _unit_rows(by_state, states, size)
        keys["action_features"] = _unit_rows(by_pair, states, actions, size)
    if flag("off_policy", off_policy):
        keys["target"] = (policy.dirichlet(np.ones(actions), states) + 1 / actions) / 2
    return keys
