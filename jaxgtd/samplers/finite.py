"""Sampling finite problems. Several lie end to end in one set of tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgtd.kernels import Transition
from jaxgtd.kernels.draws import take_row
from jaxgtd.problems.arrays import Floats, Ints
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.samplers.base import STATIC, Sampler
from jaxgtd.samplers.laws import Laws, build_laws


class Tables(NamedTuple):
    """Law p is problem p's first draw. The laws of states, or of pairs in control, follow."""

    laws: Laws
    links: Any  # [edge, 2]: state, next state
    values: Any  # [edge, 4]: reward, discount, ratio, terminal
    features: Any  # [state, d], or in control [state, A, d]
    behaviour: Any  # [state, A], in control


def build_tables(
    problems: Sequence[FiniteProblem],
    dtype: str,
    control: bool = False,
    edge_laws: Sequence[Floats] | None = None,
) -> Tables:
    """Stack the problems. With `edge_laws`, law p draws an edge of problem p, not a first state."""
    entries: list[tuple[Ints | int, Ints, Floats]] = []
    links, values = [], []
    width = problems[0].actions if control else 1
    states = edges = 0
    for index, problem in enumerate(problems):
        table = problem.edges
        numbers = edges + np.arange(table.state.size)
        if edge_laws is not None:
            entries.append((index, numbers, edge_laws[index]))
        else:
            entries.append((index, states + np.arange(problem.states), problem.initial))
            law = len(problems) + (states + table.state) * width + table.action * control
            chances = table.probability if control else problem.edge_chances(problem.behaviour)
            entries.append((law, numbers, chances))
        links.append(states + np.column_stack([table.state, table.next_state]))
        columns = table.reward, problem.edge_discounts, problem.edge_ratios, table.terminal
        values.append(np.column_stack(columns))
        states, edges = states + problem.states, edges + table.state.size
    features = [problem.action_features if control else problem.features for problem in problems]
    return Tables(
        laws=build_laws(entries, len(problems) + states * width),
        links=np.concatenate(links, dtype=np.int32),
        values=np.concatenate(values, dtype=dtype),
        features=np.concatenate(features, dtype=dtype),
        behaviour=np.concatenate([p.behaviour for p in problems], dtype=dtype) if control else None,
    )


def _first_state_law(tables: Tables, width: int = 1) -> int:
    return tables.laws.spans.shape[0] - tables.features.shape[0] * width


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FiniteSampler(Sampler):
    """The behaviour's trajectory, or independent draws from its stationary law."""

    tables: Tables
    problem: Array
    episodic: bool = field(metadata=STATIC)
    independent: bool = field(metadata=STATIC)

    @property
    def _words(self) -> int:
        return 2

    def _start(self, key: Array) -> Array | None:
        return None if self.independent else self.tables.laws.draw(self.problem, key[0])

    def _advance(self, state: Any, words: Array) -> tuple[Array | None, Array]:
        tables = self.tables
        if self.independent:
            return None, tables.laws.draw(self.problem, words[0])
        edge = tables.laws.draw(_first_state_law(tables) + state, words[0])
        state = take_row(tables.links, edge)[1]
        if self.episodic:
            state = jnp.where(
                self._outcome(edge)[1], tables.laws.draw(self.problem, words[1]), state
            )
        return state, edge

    def _observe(self, record: Array) -> Transition:
        state, next_state = take_row(self.tables.links, record)
        reward, discount, ratio, _ = take_row(self.tables.values, record)
        features = self.tables.features
        return Transition(
            take_row(features, state), reward, discount, take_row(features, next_state), ratio
        )

    def _outcome(self, record: Array) -> tuple[Array, Array]:
        values = take_row(self.tables.values, record)
        return values[0], values[3] > 0


@dataclass(frozen=True)
class FiniteWorld:
    """A finite problem, for a learner that chooses the actions."""

    tables: Tables
    problem: Array
    episodic: bool

    time_limit = 0
    move_words = 1
    reset_words = 1

    def reset(self, words: Array) -> Array:
        return self.tables.laws.draw(self.problem, words[0])

    def move(self, state: Array, action: Array, words: Array) -> tuple[Array, Array, Array, Array]:
        tables, actions = self.tables, self.tables.features.shape[1]
        edge = tables.laws.draw(
            _first_state_law(tables, actions) + state * actions + action, words[0]
        )
        reward, discount, _, terminal = take_row(tables.values, edge)
        return take_row(tables.links, edge)[1], reward, discount, terminal > 0

    def action_features(self, state: Array) -> Array:
        return take_row(self.tables.features, state)

    def behaviour(self, state: Array) -> Array:
        return take_row(self.tables.behaviour, state)
