"""Finite Markov decision processes, validated once when they are built."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxgtd import limits
from jaxgtd.errors import InputError
from jaxgtd.problems import arrays
from jaxgtd.problems.arrays import Floats
from jaxgtd.problems.edges import Edges, Layout, edge_rewards, from_list, from_matrix, lazier
from jaxgtd.values import count, number


@dataclass(frozen=True, eq=False)
class FiniteProblem:
    """One table of edges, from which both the samplers and the exact answers derive.

    Build one with `finite_problem`. A terminal edge ends the episode, and the next one starts
    from `initial`. Terminal states have no edges.
    """

    edges: Edges
    discount: float
    given_features: Floats | None
    given_action_features: Floats | None
    behaviour: Floats
    target: Floats
    initial: Floats
    initial_weights: Floats | None
    notes: tuple[str, ...] = field(compare=False)

    @property
    def states(self) -> int:
        return self.behaviour.shape[0]

    @property
    def actions(self) -> int:
        return self.behaviour.shape[1]

    @property
    def episodic(self) -> bool:
        return bool(self.edges.terminal.any())

    @cached_property
    def features(self) -> Floats:
        """[S, d]; one-hot unless given."""
        if self.given_features is not None:
            return self.given_features
        if self.states > limits.FEATURES:
            raise InputError(
                f"one-hot features for {self.states:,} states are over the limit of "
                f"{limits.FEATURES:,} features. Give `features`."
            )
        return np.eye(self.states)

    @cached_property
    def action_features(self) -> Floats:
        """[S, A, d]; unless given, `features` in a block for each action."""
        if self.given_action_features is not None:
            return self.given_action_features
        size = self.actions * self.features.shape[1]
        count("the number of features in a block for each action", size, most=limits.FEATURES)
        arrays.check_size("action_features", self.states, self.actions, size)
        blocks = np.einsum("ab,sd->sabd", np.eye(self.actions), self.features)
        return blocks.reshape(self.states, self.actions, size)

    @cached_property
    def edge_discounts(self) -> Floats:
        return np.where(self.edges.terminal, 0.0, self.discount)

    @cached_property
    def edge_ratios(self) -> Floats:
        """Target over behaviour on each edge; 0 where neither takes the action."""
        ratios = self.target / np.where(self.behaviour > 0, self.behaviour, 1.0)
        return ratios[self.edges.state, self.edges.action]

    def edge_chances(self, policy: Floats) -> Floats:
        """Return each edge's probability given its state, under an [S, A] policy."""
        return policy[self.edges.state, self.edges.action] * self.edges.probability


def finite_problem(
    transitions: Any = None,
    rewards: Any = None,
    discount: float | None = None,
    *,
    edges: Any = None,
    features: Any = None,
    action_features: Any = None,
    behaviour: Any = None,
    target: Any = None,
    initial: Any = None,
    terminal: Any = None,
    initial_weights: Any = None,
    laziness: float = 0.0,
    feature_scale: float = 1.0,
) -> FiniteProblem:
    """Check the keys of a problem file, and return the problem.

    `transitions` and `rewards` may also be SciPy sparse: [S, S], [S, A, S], [S·A, S], or a list
    of one [S, S] matrix for each action.

    >>> finite_problem([[0.5, 0.5], [1.0, 0.0]], rewards=[0.0, 1.0], discount=0.9).states
    2
    """
    notes: list[str] = []
    table, layout, live = _moves(transitions, edges, rewards, terminal, notes)
    if discount is None:
        raise InputError("discount is missing. Give it in the problem file or under [problem].")
    discount = number("discount", discount, least=0, most=1)
    if discount == 1 and not table.terminal.any():
        raise InputError("discount is 1 but no episode ends. Lower it, or give `terminal` states.")
    acting = _policy("behaviour", behaviour, layout, live, notes)
    judged = acting if target is None else _policy("target", target, layout, live, notes)
    if (unseen := np.argwhere((judged > 0) & (acting == 0))).size:
        raise InputError(
            f"in state {unseen[0, 0]} the target takes action {unseen[0, 1]}, which the behaviour "
            "never does, so its value cannot be learnt."
        )
    scale = number("feature_scale", feature_scale, above=0)
    one_hot = features is None and (action_features is None or layout.states <= limits.FEATURES)
    if scale != 1 and one_hot:
        features = np.eye(count("the number of features", layout.states, most=limits.FEATURES))
    pair_layout = {"[S, A, d]": (layout.states, layout.actions, None)}
    return FiniteProblem(
        edges=lazier(table, number("laziness", laziness, least=0, below=1)),
        discount=discount,
        given_features=_features("features", features, {"[S, d]": (live.size, None)}, live, scale),
        given_action_features=_features(
            "action_features", action_features, pair_layout, live, scale
        ),
        behaviour=acting,
        target=judged,
        initial=_initial(initial, live, notes),
        initial_weights=(
            None if initial_weights is None else arrays.vector("initial_weights", initial_weights)
        ),
        notes=tuple(notes),
    )


def _moves(
    transitions: Any, listed: Any, rewards: Any, terminal: Any, notes: list[str]
) -> tuple[Edges, Layout, NDArray[np.bool_]]:
    """Return the checked edges, and which states are not terminal."""
    if (transitions is None) == (listed is None):
        fault = (
            "transitions is missing" if listed is None else "transitions and edges are both given"
        )
        raise InputError(f"{fault}: a problem needs either `transitions` or `edges`.")
    edges, layout, paid = (
        (*from_matrix(transitions), False) if listed is None else from_list(listed)
    )
    if paid == (rewards is not None):
        raise InputError(
            "rewards are given twice: in `edges` too." if paid else "rewards is missing."
        )
    live = np.ones(layout.states, bool)
    if terminal is not None:
        listed_states = np.atleast_1d(arrays.numeric("terminal", terminal))
        if np.asarray(terminal).dtype == bool:
            raise InputError("terminal must list the terminal states by number, not be a mask.")
        if listed_states.ndim != 1 or np.unique(listed_states).size < listed_states.size:
            raise InputError("terminal must list each terminal state once, by number.")
        live[arrays.indices("terminal", listed_states, layout.states)] = False
    if not live.any():
        raise InputError("every state is terminal, so nothing can be sampled.")
    edges = edges.take(live[edges.state] & (edges.probability != 0))

    def describe(row: int) -> str:
        state, action = divmod(row, layout.actions)
        return f"transitions for state {state}" + f", action {action}" * layout.has_actions

    rows = edges.state * layout.actions + edges.action
    chances = arrays.normalised(
        edges.probability, rows, live.repeat(layout.actions), describe, notes
    )
    reward = edges.reward if paid else edge_rewards(rewards, edges, layout)
    if (wrong := np.flatnonzero(~np.isfinite(reward))).size:
        place = describe(rows[wrong[0]]).replace("transitions", "rewards")
        raise InputError(f"{place} hold NaN or an infinity: every reward must be finite.")
    return (
        edges._replace(probability=chances, reward=reward, terminal=~live[edges.next_state]),
        layout,
        live,
    )


def _policy(
    name: str, value: Any, layout: Layout, live: NDArray[np.bool_], notes: list[str]
) -> Floats:
    uniform = np.full(layout[:2], 1 / layout.actions)
    if value is None:
        return uniform
    table = np.where(live[:, None], arrays.shaped(name, value, {"[S, A]": layout[:2]}), uniform)
    rows = np.arange(layout.states).repeat(layout.actions)
    return arrays.normalised(
        table.ravel(), rows, live, lambda state: f"{name} probabilities for state {state}", notes
    ).reshape(table.shape)


def _initial(value: Any, live: NDArray[np.bool_], notes: list[str]) -> Floats:
    if value is None:
        return live / live.sum()
    law = arrays.shaped("initial", value, {"[S]": (live.size,)})
    rows, used = np.zeros(live.size, np.int64), np.ones(1, bool)
    law = arrays.normalised(law, rows, used, lambda _: "initial probabilities", notes) * live
    if not law.any():
        raise InputError("initial starts every episode in a terminal state.")
    return law / law.sum()


def _features(
    name: str, value: Any, layout: dict[str, Any], live: NDArray[np.bool_], scale: float
) -> Floats | None:
    if value is None:
        return None
    table = arrays.shaped(name, value, layout)
    count(f"the number of {name}", table.shape[-1], most=limits.FEATURES)
    table[~live] = 0
    return arrays.finite(name, table) * scale
