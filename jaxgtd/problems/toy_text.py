"""Gymnasium's toy-text environments, read from their transition tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxgtd.errors import InputError
from jaxgtd.values import choice, shown


def toy_text(name: object, options: object) -> dict[str, Any]:
    """Return the keys of a problem file. Gymnasium's time limit is not part of the MDP."""
    try:
        import gymnasium
    except ImportError:
        raise InputError('gymnasium is not installed: pip install "jaxgtd[gymnasium]".') from None
    if not isinstance(options, Mapping):
        raise InputError(f"options must be a table, not {shown(options)}.")
    found = choice("gymnasium", name, gymnasium.registry)
    if options.get("fickle_passenger"):
        raise InputError(
            "fickle_passenger acts outside Taxi's transition table, so it has no effect."
        )
    try:
        environment: Any = gymnasium.make(found, **options).unwrapped
    except Exception as error:  # the environment's own constructor may raise anything
        cause = str(error).split(" was raised from")[0]
        raise InputError(f"gymnasium cannot make {found} with {dict(options)}: {cause}") from None
    if not hasattr(environment, "P") or not hasattr(environment, "initial_state_distrib"):
        raise InputError(f"{found} has no transition table. FrozenLake, CliffWalking and Taxi do.")
    return from_table(environment.P, environment.initial_state_distrib)


def from_table(table: Mapping[int, Mapping[int, Any]], initial: Any) -> dict[str, Any]:
    """Return problem keys from table[state][action] = [(chance, next, reward, terminated), ...]."""
    moves = np.array(
        [
            (state, action, next_state, chance, reward, terminated)
            for state, actions in table.items()
            for action, outcomes in actions.items()
            for chance, next_state, reward, terminated in outcomes
            if chance > 0
        ],
        np.float64,
    )
    states, start = len(table), np.asarray(initial, np.float64)
    ends = moves[:, 5] > 0
    source, destination = moves[:, 0].astype(int), moves[:, 2].astype(int)
    graph = sparse.csr_array((moves[~ends, 3], (source[~ends], destination[~ends])), (states,) * 2)
    visited = np.isfinite(csgraph.dijkstra(graph, indices=np.flatnonzero(start), min_only=True))
    # The table flags moves, not states. A state that episodes both end in and pass through stays
    # an ordinary one, and the moves that end there go to an extra terminal state.
    terminal = np.unique(destination[ends & ~visited[destination]]).tolist()
    if (redirected := ends & visited[destination]).any():
        moves[redirected, 2] = states
        terminal, start = [*terminal, states], np.append(start, 0)
    return {"edges": moves[:, :5], "initial": start, "terminal": terminal}
