"""The exact answers that a block's runs are measured against, arranged for one compiled program.

Most blocks have one set of answers. Otherwise the sets that differ only in their numbers are
stacked, and each goes with a row of the runs that share it.
"""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, subjaxprs
from jax.tree_util import Partial

from jaxgtd.metrics.base import Measure
from jaxgtd.sweeps.planning.grids import Members
from jaxgtd.sweeps.planning.groups import Group
from jaxgtd.typing import Ints, PyTree

Functions = dict[str, Partial]  # by the metric's name. A metric that a run lacks is left out.


class Stack(NamedTuple):
    functions: Functions  # whose arrays have a row for each set of answers
    runs: np.ndarray  # [set, place]: the runs that share each set, padded with repeats


class Stacks(NamedTuple):
    stacks: list[Stack]
    positions: np.ndarray  # where each run lies, when the stacks' rows are laid end to end


Answers = Functions | Stacks


def _measures(group: Group, members: Members) -> tuple[list[dict[str, Measure]], Ints]:
    """Return the distinct ways in which the runs are measured, and each run's number among them."""
    known, (distinct, which) = group.recording.measures, group.grid.streams(members)
    numbers: dict[tuple[tuple[str, Measure], ...], int] = {}

    @functools.cache
    def number(experiment: Hashable) -> int:
        pairs = ((name, each[experiment]) for name, each in known.items() if experiment in each)
        return numbers.setdefault(tuple(pairs), len(numbers))

    experiment_at = group.grid.experiment_at
    table = [[number(experiment_at(row, *pair)) for pair in distinct] for row in members.rows]
    return [dict(pairs) for pairs in numbers], np.array(table)[:, which].ravel()


def _stacked(*arrays: np.ndarray) -> np.ndarray:
    """Stack arrays, padding each with zeros to the largest shape."""
    shape = map(max, zip(*map(np.shape, arrays), strict=True))
    stack = np.zeros((len(arrays), *shape), np.result_type(*arrays))
    for row, array in enumerate(arrays):
        corner: list[int | slice] = [row, *map(slice, np.shape(array))]
        stack[tuple(corner)] = array
    return stack


def answers_of(group: Group, members: Members) -> Answers:
    measures, which = _measures(group, members)
    sets = [{k: group.metrics.function(each) for k, each in found.items()} for found in measures]
    if len(sets) == 1:
        return sets[0]
    sharing = np.split(np.argsort(which, kind="stable"), np.cumsum(np.bincount(which))[:-1])
    alike: dict[Hashable, list[int]] = {}
    for number, functions in enumerate(sets):
        alike.setdefault(jax.tree.structure(functions), []).append(number)
    stacks, positions, end = [], np.empty(which.size, np.int32), 0
    for numbers in alike.values():
        # With a power of two, blocks that are cut a little differently share a program.
        length = 1 << (max(sharing[number].size for number in numbers) - 1).bit_length()
        for number in numbers:
            positions[sharing[number]] = end + np.arange(sharing[number].size)
            end += length
        runs = np.array([np.resize(sharing[number], length) for number in numbers], np.int32)
        stacks.append(Stack(jax.tree.map(_stacked, *(sets[number] for number in numbers)), runs))
    return Stacks(stacks, positions)


def _largest_array(jaxpr: Jaxpr) -> int:
    results = (var.aval for equation in jaxpr.eqns for var in equation.outvars)
    sizes = [each.size for each in results if isinstance(each, jax.core.ShapedArray)]
    return max([1, *sizes, *map(_largest_array, subjaxprs(jaxpr))])


def _in_batches(function: Callable[[PyTree], PyTree], rows: PyTree, batch: int) -> PyTree:
    if len(jax.tree.leaves(rows)[0]) <= batch:
        return jax.vmap(function)(rows)
    return lax.map(function, rows, batch_size=batch)


def for_each_run(
    measure: Callable[[Functions, PyTree], PyTree], answers: Answers, runs: PyTree, most: int
) -> PyTree:
    """Return `measure(functions, run)` for each row of `runs`, with that run's own functions.

    The runs go in batches, such that no array in between has more than `most` numbers.
    """
    measure = jax.jit(measure)  # so that sizing a batch and running it share one trace

    def row(tree: PyTree, index: Array | int) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[index], tree)

    def batch_size(functions: Functions) -> int:
        return max(1, most // _largest_array(measure.trace(functions, row(runs, 0)).lojax.jaxpr))

    def stacked(stack: Stack) -> PyTree:
        batch = batch_size(row(stack.functions, 0))

        def one_set(each: Stack) -> PyTree:
            return _in_batches(lambda at: measure(each.functions, row(runs, at)), each.runs, batch)

        found = _in_batches(one_set, stack, max(1, batch // stack.runs.shape[1]))
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), found)

    if not isinstance(answers, Stacks):
        return _in_batches(functools.partial(measure, answers), runs, batch_size(answers))
    parts = map(stacked, answers.stacks)
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[answers.positions], *parts)
