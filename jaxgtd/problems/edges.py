"""The table of edges, from each of the forms in which transitions and rewards are given."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from jaxgtd import limits
from jaxgtd.errors import InputError
from jaxgtd.problems import arrays
from jaxgtd.problems.arrays import Floats, Ints
from jaxgtd.values import count

_LAYOUT = "[S, A, S] (state, action, next state), or [S, S] with no actions"


class Edges(NamedTuple):
    """Every move of positive probability, in order of state and then action."""

    state: Ints
    action: Ints
    next_state: Ints
    probability: Floats  # given the state and the action
    reward: Floats
    terminal: NDArray[np.bool_]

    def take(self, which: NDArray[Any]) -> "Edges":
        return Edges._make(column[which] for column in self)

    def ordered(self) -> "Edges":
        return self.take(np.lexsort((self.next_state, self.action, self.state)))


class Layout(NamedTuple):
    states: int
    actions: int
    has_actions: bool


def checked_layout(states: int, actions: int, edges: int, has_actions: bool = True) -> Layout:
    count("the number of states", states, most=limits.STATES)
    count("the number of actions", actions, most=limits.ACTIONS)
    count("the number of state-action pairs", states * actions, most=limits.EDGES)
    count("the number of possible moves", edges, least=0, most=limits.EDGES)
    return Layout(states, actions, has_actions)


def _is_sparse(value: Any) -> bool:
    listed = isinstance(value, list | tuple) and len(value) > 0
    return sparse.issparse(value) or (listed and all(map(sparse.issparse, value)))


def _pair_rows(name: str, value: Any) -> tuple[sparse.csr_array, Layout]:
    """Return a matrix whose row s·A + a belongs to state s and action a."""
    if _is_sparse(value) and not sparse.issparse(value):
        if len({matrix.shape for matrix in value}) > 1 or value[0].shape[0] != value[0].shape[-1]:
            raise InputError(f"{name} as a list needs one sparse [S, S] matrix for each action.")
        value = sparse.hstack(value).reshape(-1, value[0].shape[-1])
    table: Any = value if sparse.issparse(value) else arrays.numeric(name, value)
    shape = table.shape
    states = shape[-1] if shape else 0
    stacked = sparse.issparse(table) and len(shape) == 2 and states > 0 and shape[0] % states == 0
    if not (stacked or (len(shape) in (2, 3) and shape[0] == states)) or 0 in shape:
        swapped = len(shape) == 3 and shape[1] == shape[2]
        hint = " This looks like [A, S, S]: swap the first two axes." if swapped else ""
        raise InputError(f"{name} has shape {list(shape)}, but must be {_LAYOUT}.{hint}")
    actions = shape[1] if len(shape) == 3 else shape[0] // states
    edges = table.nnz if sparse.issparse(table) else np.count_nonzero(table)
    layout = checked_layout(states, actions, int(edges), len(shape) == 3 or actions > 1)
    if table.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers only.")
    matrix = sparse.csr_array(table.reshape(states * actions, states), dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    return matrix, layout


def from_matrix(transitions: Any) -> tuple[Edges, Layout]:
    """Return edges with no reward yet, from a dense or sparse array of probabilities."""
    matrix, layout = _pair_rows("transitions", transitions)
    entries = matrix.tocoo()
    state, action = np.divmod(entries.row.astype(np.int64), layout.actions)
    blank = np.zeros(entries.nnz)
    return Edges(
        state, action, entries.col.astype(np.int64), entries.data, blank, blank > 0
    ), layout


def from_list(edges: Any) -> tuple[Edges, Layout, bool]:
    """Return edges from rows (state, action, next, probability[, reward]), and if they pay."""
    table = arrays.shaped("edges", edges, {"[edges, 4]": (None, 4), "[edges, 5]": (None, 5)})
    state, next_state = (arrays.indices("edges", table[:, i], limits.STATES) for i in (0, 2))
    action = arrays.indices("edges", table[:, 1], limits.ACTIONS)
    states = int(max(state.max(), next_state.max())) + 1
    layout = checked_layout(states, int(action.max()) + 1, len(table), bool(action.any()))
    paid = table.shape[1] == 5
    reward = table[:, 4] if paid else np.zeros(len(table))
    found = Edges(state, action, next_state, table[:, 3], reward, np.zeros(len(table), bool))
    return found.ordered(), layout, paid


def edge_rewards(rewards: Any, edges: Edges, layout: Layout) -> Floats:
    """Return each edge's reward from an array over states, pairs or moves."""
    states, actions, has_actions = layout
    by_pair = getattr(rewards, "shape", None) == (states, actions) and has_actions
    if _is_sparse(rewards) and not by_pair:
        matrix, found = _pair_rows("rewards", rewards)
        if found[:2] != layout[:2]:
            raise InputError("sparse rewards must have the same shape as transitions.")
        return np.asarray(matrix[edges.state * actions + edges.action, edges.next_state])
    layouts: dict[str, tuple[int | None, ...]] = {"[S]": (states,), "[S, A]": (states, actions)}
    layouts |= (
        {"[S, A, S]": (states, actions, states)} if has_actions else {"[S, S]": (states,) * 2}
    )
    table = arrays.shaped("rewards", rewards, layouts)
    if table.shape == (states, states) and not has_actions:
        return table[edges.state, edges.next_state]
    return table[(edges.state, edges.action, edges.next_state)[: table.ndim]]


def lazier(edges: Edges, laziness: float) -> Edges:
    """Return the edges of l·I + (1 − l)·P, in which staying pays the action's mean reward."""
    if laziness == 0:
        return edges
    new = np.r_[True, (np.diff(edges.state) != 0) | (np.diff(edges.action) != 0)]
    firsts = np.flatnonzero(new)
    state, mean = edges.state[firsts], np.add.reduceat(edges.probability * edges.reward, firsts)
    chance = np.full(firsts.size, laziness)
    stays = Edges(state, edges.action[firsts], state, chance, mean, np.zeros(firsts.size, bool))
    moves = edges._replace(probability=edges.probability * (1 - laziness))
    return Edges._make(map(np.concatenate, zip(moves, stays, strict=True))).ordered()
