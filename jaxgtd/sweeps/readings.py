"""From a block's state at a checkpoint to its metrics."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxgtd.engines.program import Inputs
from jaxgtd.kernels.averaging import Average
from jaxgtd.problems.arrays import Floats, Ints
from jaxgtd.sweeps.groups import Group
from jaxgtd.sweeps.metrics import Measure, Reading
from jaxgtd.sweeps.names import NEAREST, REWARDS
from jaxgtd.sweeps.program import Run

# What a run that has diverged is recorded as; for the errors, +inf.
_DIVERGED = {**dict.fromkeys(REWARDS, -np.inf), NEAREST: np.nan}


def sums(average: Average) -> Any:
    """Return (Σ weight·point, Σ weight) in float64."""
    return jax.tree.map(lambda recent, total, lost: total + (recent.astype(float) + lost), *average)


def _widened(leaf: np.ndarray) -> np.ndarray:
    return leaf.astype(np.float64) if leaf.dtype.kind == "f" else leaf


class Gauge:
    """Measures one block. Runs that share an exact answer are measured in one call."""

    def __init__(self, group: Group, inputs: Inputs, rows: Ints, columns: Ints) -> None:
        self.group, self.inputs, self.shape = group, inputs, (rows.size, columns.size)
        self.needs_state = any(function is not None for function in group.plan.metrics.values())
        runs = np.arange(rows.size * columns.size).reshape(self.shape)
        spans = {int(column): np.flatnonzero(columns == column) for column in np.unique(columns)}
        self.parts: dict[str, list[tuple[Measure, Any]]] = {}
        for name, measures in group.plan.measures.items():
            alike: dict[Measure | None, list[Ints]] = {}
            for place, row in enumerate(rows):
                for column, span in spans.items():
                    alike.setdefault(measures.get(group.cells[row][column]), []).append(
                        runs[place, span]
                    )
            self.parts[name] = [
                (measure, slice(None) if len(alike) == 1 else np.concatenate(members))
                for measure, members in alike.items()
                if measure is not None
            ]

    def _latest(self, own: Run) -> Any:
        return jax.tree.map(_widened, self.group.vectors(self.inputs, own.learner))

    def _estimates(self, own: Run, skipped: Any) -> Any:
        if own.average is None:
            return self._latest(own)
        points, weight = sums(own.average)
        if skipped is not None:
            points, weight = jax.tree.map(np.subtract, (points, weight), skipped)
        if weight.all():
            return jax.tree.map(lambda total: total / _like(weight, total), points)
        return jax.tree.map(
            lambda total, last: np.where(
                _like(weight, total) == 0, last, total / _like(weight, total)
            ),
            points,
            self._latest(own),
        )

    def _overflowed(self, estimates: Any, state: Any) -> Iterator[np.ndarray]:
        yield from (leaf for leaf in jax.tree.leaves(estimates) if not np.isfinite(leaf).all())
        for number, leaf in enumerate(jax.tree.leaves(state)):
            if not np.isfinite(leaf).all() and self.group.starts_finite[number]:
                yield leaf

    def read(
        self, own: Run, diverged: np.ndarray, skipped: Any = None
    ) -> tuple[dict[str, Floats], np.ndarray]:
        """Return the metrics, and which runs have diverged by now.

        `skipped` is the sums of the part of the run that a tail average leaves out.
        """
        size = self.shape[0] * self.shape[1]

        def flat(leaf: np.ndarray) -> np.ndarray:
            return leaf.reshape(size, *leaf.shape[2:])

        with np.errstate(all="ignore"):
            weights, auxiliary = self._estimates(own, skipped)
            for leaf in self._overflowed((weights, auxiliary), own.learner):
                diverged = diverged | ~np.isfinite(leaf).reshape(*self.shape, -1).all(axis=2)
            rewards = {}
            if own.tally is not None:
                total, steps = sums(own.tally.rewards)
                latest = np.where(own.tally.ended, own.tally.latest.astype(float), np.nan)
                rewards = dict(zip(REWARDS, (total / steps, latest), strict=True))
            state = jax.tree.map(_widened, own.learner) if self.needs_state else None
            reading = jax.tree.map(flat, Reading(weights, auxiliary, rewards, state))
            gone = flat(diverged)
            if gone.any():
                cleared = jax.tree.map(
                    lambda leaf: np.where(_like(gone, leaf), 0, leaf), reading[:2]
                )
                reading = Reading(*cleared, *reading[2:])
            values = {name: self._metric(name, reading, gone) for name in self.parts}
        return {name: v.reshape(*self.shape, *v.shape[1:]) for name, v in values.items()}, diverged

    def _metric(self, name: str, reading: Reading, gone: np.ndarray) -> Floats:
        values = np.full(reading.weights.shape if name == "weights" else gone.shape, np.nan)
        is_error = name not in _DIVERGED and self.group.plan.metrics.get(name) is None
        for measure, members in self.parts[name]:
            found = measure(jax.tree.map(lambda leaf, members=members: leaf[members], reading))
            # An error that overflows on the way can come out as NaN.
            lost = _like(gone[members], found) | (np.isnan(found) if is_error else False)
            values[members] = np.where(lost, _DIVERGED.get(name, np.inf), found)
        return values


def _like(leading: np.ndarray, array: np.ndarray) -> np.ndarray:
    """Return `leading` with axes added at the end, so that it broadcasts against `array`."""
    return leading.reshape(leading.shape + (1,) * (array.ndim - leading.ndim))


def try_metrics(group: Group) -> None:
    """Trace the group's step, and try a user's metrics on one run, before any work is done."""
    inputs, carry = group.example((1, 1))
    if any(function is not None for function in group.plan.metrics.values()):
        first = np.zeros(1, np.int64)
        Gauge(group, inputs, first, first).read(carry.own, np.zeros((1, 1), bool))
