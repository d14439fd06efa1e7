"""Checks a problem's moves, and finds which states are terminal and which actions allowed."""

from typing import Any, NamedTuple

import numpy as np

from jaxgtd.errors import InputError
from jaxgtd.problems import arrays
from jaxgtd.problems.edges import (
    ACTION_FIRST,
    STATE_FIRST,
    Edges,
    Sizes,
    edge_rewards,
    from_list,
    from_matrix,
    shape_of,
)
from jaxgtd.typing import Mask
from jaxgtd.values import choice


class Moves(NamedTuple):
    edges: Edges
    live: Mask  # [S]: the states that are not terminal
    allowed: Mask  # [S, A]; all true in a terminal state


def live_states(terminal: object, states: int) -> Mask:
    live = np.ones(states, bool)
    if terminal is not None:
        listed = np.atleast_1d(arrays.numeric("terminal", terminal))
        if np.asarray(terminal).dtype == bool:
            raise InputError("terminal must list the terminal states by number, not be a mask.")
        if listed.ndim != 1 or np.unique(listed).size < listed.size:
            raise InputError("terminal must list each terminal state once, by number.")
        live[arrays.indices("terminal", listed, states)] = False
    if not live.any():
        raise InputError("every state is terminal, so nothing can be sampled.")
    return live


def _allowed_by(given: object, sizes: Sizes) -> Mask:
    if given is None:
        return np.ones(sizes[:2], bool)
    table = arrays.shaped("allowed", given, {"[S, A]": sizes[:2]})
    if not np.isin(table, (0, 1)).all():
        raise InputError("allowed must hold only true and false, one for each state and action.")
    return table > 0


def _paying_edges(keys: dict[str, Any], notes: list[str]) -> tuple[Edges, Sizes, Mask]:
    """Return the edges with their rewards, and the pairs that a reward of −inf rules out."""
    transitions, listed, rewards = keys["transitions"], keys["edges"], keys["rewards"]
    if transitions is None and listed is None:
        raise InputError("transitions is missing: a problem needs either `transitions` or `edges`.")
    if transitions is not None and listed is not None:
        raise InputError("transitions and edges are both given. Keep one.")
    layout = keys["layout"]
    if layout is not None:
        layout = choice("layout", layout, (STATE_FIRST, ACTION_FIRST))
    if listed is None:
        (edges, sizes, layout), paid = from_matrix(transitions, layout, notes), False
    else:
        edges, sizes, paid = from_list(listed)
    if paid and rewards is not None:
        raise InputError("rewards are given twice: in `edges` too.")
    if not paid and rewards is None:
        raise InputError("rewards is missing.")
    barred = np.zeros(sizes[:2], bool)
    if not paid:
        edges = edges._replace(reward=edge_rewards(rewards, edges, sizes, layout or STATE_FIRST))
        if shape_of("rewards", rewards) == sizes[:2] and sizes.has_actions:
            barred = np.isneginf(arrays.numeric("rewards", rewards))  # even where there is no edge
    worst = np.isneginf(edges.reward) & (edges.probability != 0)
    barred[edges.state[worst], edges.action[worst]] = True
    return edges, sizes, barred


def _note_unpaid(rewards: object, live: Mask, sizes: Sizes, notes: list[str]) -> None:
    """Rewards by state are paid on leaving it, and no run leaves a terminal state."""
    by_state = [(sizes.states,), sizes[:2]] if sizes.has_actions else [(sizes.states,)]
    if rewards is None or shape_of("rewards", rewards) not in by_state:
        return
    table = arrays.numeric("rewards", rewards).reshape(sizes.states, -1)
    if (unpaid := np.flatnonzero(~live & (np.isfinite(table) & (table != 0)).any(axis=1))).size:
        notes.append(
            f"the reward of terminal state {unpaid[0]} is never paid, since a state's reward is "
            "paid on leaving it. To pay it on arrival, give rewards the shape of transitions, and "
            "add it to each move into that state."
        )


def checked_moves(keys: dict[str, Any], notes: list[str]) -> Moves:
    """Return the moves of a problem file's `keys`, with probabilities that sum to 1."""
    edges, sizes, barred = _paying_edges(keys, notes)
    live, offered = live_states(keys["terminal"], sizes.states), np.zeros(sizes[:2], bool)
    _note_unpaid(keys["rewards"], live, sizes, notes)
    wanted = _allowed_by(keys["allowed"], sizes) & ~barred & live[:, None]
    edges = edges.take(wanted[edges.state, edges.action] & (edges.probability != 0))
    offered[edges.state, edges.action] = True
    if (stuck := np.flatnonzero(live & ~offered.any(axis=1))).size:
        raise InputError(
            f"transitions for state {stuck[0]} sum to 0: it has no allowed move. If episodes end "
            "there, list it under `terminal`."
        )

    def describe(row: int) -> str:
        state, action = divmod(row, sizes.actions)
        pair = f"state {state}, action {action}" if sizes.has_actions else f"state {state}"
        return f"transitions for {pair}"

    if keys["edges"] is None and (empty := np.flatnonzero(wanted & ~offered)).size:
        notes.append(f"{describe(empty[0])} sum to 0, so such actions count as not `allowed`.")
    rows = edges.state * sizes.actions + edges.action
    chances = arrays.normalised(edges.probability, rows, offered.ravel(), describe, notes)
    if (wrong := np.flatnonzero(~np.isfinite(edges.reward) & (chances > 0))).size:
        place = describe(rows[wrong[0]]).replace("transitions", "rewards")
        raise InputError(f"{place} hold NaN or +inf. Only −inf, for not allowed, may be infinite.")
    edges = edges._replace(probability=chances, terminal=~live[edges.next_state])
    return Moves(edges.take(chances > 0), live, offered | ~live[:, None])
