"""Cells that share one compiled step, as a grid of settings by streams."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxgtd.engines.compiling import compile_or_borrow_host
from jaxgtd.engines.digests import Opaque, trace_digest
from jaxgtd.engines.program import Carry, Inputs
from jaxgtd.engines.reuse import Recent, signature, tables_on
from jaxgtd.errors import InputError, users_code
from jaxgtd.experiments.base import Experiment
from jaxgtd.experiments.program import RunProgram, Setting, Stream, Tables
from jaxgtd.experiments.snapshots import snapshot
from jaxgtd.kernels import sparse
from jaxgtd.kernels.draws import threefry, word_threshold
from jaxgtd.kernels.parameters import holds_foreign_code, split
from jaxgtd.metrics.base import Measure, Snapshot
from jaxgtd.metrics.users import UsersMeasure
from jaxgtd.problems.arrays import narrowed
from jaxgtd.sweeps.config.cells import Cell
from jaxgtd.sweeps.planning.plan import Plan
from jaxgtd.sweeps.planning.recording import Recording
from jaxgtd.sweeps.planning.state_checks import check_no_references, check_storable, check_unchanged
from jaxgtd.typing import Ints

_FEW_NUMBERS = 16  # an array field with more goes in the tables
_LEARNING = ("algorithm", "recursion", "step_size")


class Members(NamedTuple):
    """A block's runs: each setting's row, and each stream's column and seed."""

    rows: Ints
    columns: Ints
    seeds: Ints


def _first_run(shape: tuple[int, int]) -> Members:
    """Return a block in which every run is the first."""
    rows, columns = (np.zeros(size, np.int64) for size in shape)
    return Members(rows, columns, columns)


def _start(program: RunProgram, inputs: Inputs, weights: Any) -> Carry:
    tables, streams, settings = inputs
    weights = jnp.broadcast_to(weights, (*inputs.shape, weights.shape[2]))
    over_streams = jax.vmap(program.start_own, (None, 0, None, 0))
    return Carry(
        jax.vmap(program.start_shared, (None, 0))(tables, streams),
        jax.vmap(over_streams, (None, None, 0, 0))(tables, streams, settings, weights),
    )


def _one_step(
    program: RunProgram, inputs: Inputs, weights: Any, t: Any
) -> tuple[Carry, Any, Any, Any]:
    """Return a block of one run at its start, that run before and after a step, and its vectors."""
    carry = _start(program, inputs, weights)
    stream, setting, shared = jax.tree.map(lambda x: x[0], (*inputs[1:], carry.shared))
    before = jax.tree.map(lambda leaf: leaf[0, 0], carry.own)
    _, sample = program.sample(inputs.tables, stream, shared, program.noise(stream, t))
    after = program.update(
        inputs.tables, stream, setting, before, sample, program.schedule(setting, t)
    )
    vectors = program.vectors(inputs.tables, stream, setting, after.learner)
    return carry, before, program.fold(after), vectors


@functools.lru_cache(maxsize=64)
def _jitted_step(program: RunProgram) -> Any:
    return jax.jit(functools.partial(_one_step, program))


_starts = Recent(64)


class Group:
    """`cells[i][j]` has learner setting i and sampler setting j. A stream is a j with a seed.

    Enter `on_host()` and `precision()` around every use.
    """

    def __init__(self, cells: list[list[Cell]], recording: Recording) -> None:
        self.cells, self.recording = cells, recording
        self.first, self.experiment = cells[0][0], cells[0][0].experiment
        self._functions: dict[Measure, Partial] = {}
        self._starts_finite: tuple[bool, ...] | None = None
        self._problems: dict[Any, int] = {}  # each with the column of its first use
        for column, cell in enumerate(cells[0]):
            self._problems.setdefault(cell.experiment.task, column)

    def precision(self) -> Any:
        return self.experiment.precision()

    def experiment_at(self, row: int, column: int, seed: int) -> Experiment:
        cell = self.cells[row][column]
        return cell.instances[seed] if cell.varies_by_seed else cell.experiment

    @cached_property
    def tables(self) -> Tables:
        return Tables(self._problem_tables(), self._learner_numbers[1])

    def _problem_tables(self) -> Any:
        if (source := self.experiment.step.source) is None:
            return None
        # Problems lie seed by seed, so that more seeds leave the earlier ones where they are.
        seeds, columns = range(len(self.first.instances)), self._problems.values()
        each = [self.experiment_at(0, column, seed) for seed in seeds for column in columns]
        chains = [experiment.chain() for experiment in each] if source.independent else []
        tasks = [experiment.task for experiment in each]
        try:
            with np.errstate(over="raise"):
                return self.experiment.once(
                    ("tables", source, *tasks, *chains),
                    lambda: source.tables([task.problem for task in tasks], chains),
                )
        except FloatingPointError:
            raise InputError(
                'the problem holds a number past float32\'s range. Set dtype = "float64".'
            ) from None

    @cached_property
    def is_foreign(self) -> bool:
        """Whether the step runs any of the user's code."""
        parts = self.experiment.learner, self.first.step_size
        return holds_foreign_code(
            (self.experiment.step.source, *(split(part)[1] for part in parts))
        )

    @cached_property
    def program(self) -> RunProgram:
        """A user's code is compiled again only if its trace has changed since an earlier sweep."""
        program = self._own_program
        if self.is_foreign and not self.traced_step.lojax.jaxpr.effects:
            with suppress(Opaque):
                return dataclasses.replace(program, code=trace_digest(self.traced_step.lojax.jaxpr))
        return program

    @cached_property
    def _own_program(self) -> RunProgram:
        experiment, step = self.experiment, self.experiment.step
        if any(cell.experiment.sampling.hold for cell in self.cells[0]):
            # Each stream has its own chance of holding, so this one only says that some do.
            step = dataclasses.replace(step, sampling=dataclasses.replace(step.sampling, hold=0.5))
        stream, words = jax.tree.map(lambda leaf: leaf[0], self._columns), []
        jax.eval_shape(lambda *given: words.append(step.words(*given)), self.tables.problem, stream)
        program = RunProgram(
            step,
            words[0],
            split(experiment.learner)[1],
            split(self.first.step_size)[1],
            experiment.algorithm.average,
            tallies=self.recording.needs("tally") and self._earns,
            episodes=self.recording.episodes if self._earns else 0,
            refreshed_length=0,
            code=experiment.shared if self.is_foreign else None,
            cuts_traces=experiment.cuts_traces,
        )
        program = dataclasses.replace(program, scheduled=self._scheduled(program))
        if not step.is_sparse:
            return program
        state = self._traced(program).out_info[1].learner
        kept = any(
            each.scale is not None or each.sums is not None
            for each in sparse.sparse_weights_in(state)
        )
        return dataclasses.replace(program, refreshed_length=experiment.features if kept else 0)

    def _scheduled(self, program: RunProgram) -> tuple[str, ...]:
        """Return the fields that reach a step as numbers: all but those that a learner calls."""

        def runs(*names: str) -> bool:
            try:
                self._traced(dataclasses.replace(program, scheduled=names))
            except (InputError, TypeError):
                return False
            return True

        algorithm = self.experiment.algorithm
        names = tuple(algorithm.schedules if self.is_foreign else algorithm.changing_fields)
        if not names or runs(*names):
            return names
        if runs():
            return ()
        # Where nothing runs, the fault is reported with every field as a number.
        return tuple(filter(runs, names)) or names

    @property
    def _earns(self) -> bool:
        try:
            self.experiment.check_rewards(by_episode=False)
        except InputError:
            return False
        return True

    def _stacked(self, owner: Any, numbers: Sequence[Any]) -> np.ndarray:
        return narrowed(f"a setting of {type(owner).__name__}", numbers, self.experiment.dtype)

    @cached_property
    def _learner_numbers(self) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
        """Each of the learner's numbers for every setting, and the tables of its large arrays."""
        learner, schedules = self.experiment.learner, self.experiment.algorithm.schedules
        # A schedule is tabulated apart from the step, where the tables are not at hand.
        in_schedules = {id(number) for each in schedules.values() for number in split(each)[0]}
        columns, tables = [], {}
        rows = (split(row[0].experiment.learner)[0] for row in self.cells)
        for place, column in enumerate(zip(*rows, strict=True)):
            if np.size(column[0]) <= _FEW_NUMBERS or id(column[0]) in in_schedules:
                columns.append(self._stacked(learner, column))
                continue
            distinct = {id(array): array for array in column}
            row_of = {key: row for row, key in enumerate(distinct)}
            tables[place] = self._stacked(learner, list(distinct.values()))
            columns.append(np.array([row_of[id(array)] for array in column], np.int32))
        return columns, tables

    @cached_property
    def settings(self) -> Setting:
        """A row for each learner setting."""
        columns = zip(*(split(row[0].step_size)[0] for row in self.cells), strict=True)
        sizes = [self._stacked(self.first.step_size, column) for column in columns]
        return Setting(self._learner_numbers[0], sizes)

    @cached_property
    def _columns(self) -> Stream:
        """A row for each sampler setting, with the root seed in place of the key."""
        index, cells = {task: number for number, task in enumerate(self._problems)}, self.cells[0]
        return Stream(
            np.array([divmod(cell.root_seed, 2**32) for cell in cells], np.uint32),
            np.array([index[cell.experiment.task] for cell in cells], np.int32),
            word_threshold([cell.experiment.sampling.hold for cell in cells]),
        )

    def inputs(self, members: Members) -> Inputs:
        roots, problems, holds = (leaf[members.columns] for leaf in self._columns)
        index = members.seeds.astype(np.uint32)
        keys = np.stack(threefry(roots.T, index, np.zeros_like(index)), axis=1)  # type: ignore[arg-type]
        if self.first.varies_by_seed:
            problems = (problems + len(self._problems) * members.seeds).astype(np.int32)
        settings = jax.tree.map(lambda leaf: leaf[members.rows], self.settings)
        return Inputs(self.tables, Stream(keys, problems, holds), settings)

    def streams(self, members: Members) -> tuple[Ints, Ints]:
        """Return the distinct (column, seed) among the streams' problems, and each stream's."""
        seeds = members.seeds if self.first.varies_by_seed else 0 * members.seeds
        count = len(self.first.instances)
        distinct, which = np.unique(members.columns * count + seeds, return_inverse=True)
        return np.column_stack(np.divmod(distinct, count)), which

    def _weights(self, members: Members) -> np.ndarray:
        """Return [setting, stream, weight], with one row along an axis where all are the same."""
        distinct, which = self.streams(members)
        starts = [
            [self.experiment_at(row, *pair).initial_weights for pair in distinct]
            for row in members.rows
        ]
        weights = np.array(starts, self.experiment.dtype)
        if (weights == weights[:1]).all():
            weights = weights[:1]
        return weights[:, :1] if (weights == weights[:, :1]).all() else weights[:, which]

    def start(self, members: Members, device: jax.Device) -> tuple[Inputs, Carry]:
        """Return a block's inputs, and its state before its first update, made on `device`."""
        inputs, weights, program = self.inputs(members), self._weights(members), self.program
        given = inputs._replace(tables=tables_on(device, inputs.tables)), weights

        def compiled() -> Callable[..., Carry]:
            start, options = functools.partial(_start, program), program.step.start_options
            return compile_or_borrow_host(device, start, *given, cpu_options=options)

        return inputs, _starts.get((device, signature(given), program), compiled)(*given)

    def example(self, shape: tuple[int, int]) -> tuple[Inputs, Carry]:
        """Return a block of this shape whose state is all zeros, and takes no memory."""

        def zeros(*sizes: int) -> Callable[[Any], np.ndarray]:
            return lambda leaf: np.broadcast_to(
                np.zeros((), leaf.dtype), sizes + leaf.shape[len(sizes) :]
            )

        shared, own = self.one_run
        carry = Carry(jax.tree.map(zeros(shape[1]), shared), jax.tree.map(zeros(*shape), own))
        return self.inputs(_first_run(shape)), carry

    def _traced(self, program: RunProgram) -> Any:
        with users_code(f"a step of {self.experiment.algorithm.name}", self.is_foreign):
            weights = jax.ShapeDtypeStruct((1, 1, self.experiment.features), self.experiment.dtype)
            return _jitted_step(program).trace(
                self.inputs(_first_run((1, 1))), weights, np.int32(0)
            )

    @cached_property
    def traced_step(self) -> Any:
        """The start, one step and a fold of one run: all that the runs compute."""
        return self._traced(self._own_program)

    @cached_property
    def one_run(self) -> Carry:
        """The shapes of a block of one run. Tracing it checks the user's code."""
        name, features = self.experiment.algorithm.name, self.experiment.features
        carry, before, after, (estimate, _) = self.traced_step.out_info
        check_storable(carry)
        check_unchanged(f"{name}'s", before.learner, after.learner)
        check_unchanged("the environment's", before.actor, after.actor)
        check_no_references(name, self.traced_step.lojax.jaxpr)
        is_sparse = isinstance(estimate, sparse.SparseWeights)
        if (
            getattr(estimate, "shape", None) != (features,)
            or is_sparse != self.program.step.is_sparse
        ):
            raise InputError(f"{name}.estimate must return the {features} weights.")
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), carry)

    def notes(self) -> Iterator[str]:
        """Yield what narrowing the settings to float32 has done to them."""
        for row, cells in enumerate(self.cells):
            experiment = cells[0].experiment
            numbers, name = split(experiment.learner)[0], experiment.algorithm.name
            for place, (given, column) in enumerate(
                zip(numbers, self.settings.learner, strict=True)
            ):
                held = (
                    self.tables.fields[place][column[row]]
                    if place in self.tables.fields
                    else column[row]
                )
                lost = _is_ordinary(given) & ~_is_ordinary(held)
                if lost.any() and not np.all(given == experiment.traits.radius):
                    yield f'a setting of {name} is past float32\'s range. Set dtype = "float64".'

    def starts_finite(self, shape: tuple[int, int], device: jax.Device) -> tuple[bool, ...]:
        """Say which leaves of the learner's state do. A running minimum may start at infinity.

        The first run decides. It is started in a block of `shape`, which is compiled anyway.
        """
        if not self.is_foreign:
            return (True,) * len(jax.tree.leaves(self.one_run.own.learner))
        if self._starts_finite is None:
            leaves = jax.tree.leaves(self.start(_first_run(shape), device)[1].own.learner)
            if device.platform == "cpu":  # NumPy takes a slice without compiling
                leaves = jax.device_get(leaves)
            self._starts_finite = tuple(np.isfinite(np.asarray(x[0, 0])).all() for x in leaves)
        return self._starts_finite

    def measures(self, name: str, seeds: int | None = None) -> list[Any]:
        """Return the distinct ways in which the runs measure a metric, or the first `seeds` do."""
        known = self.recording.measures[name]
        experiments = (
            each for row in self.cells for cell in row for each in cell.instances[:seeds]
        )
        return list(dict.fromkeys(known[each] for each in experiments if each in known))

    @cached_property
    def snapshot(self) -> Snapshot:
        """The shapes of what a metric is given."""
        _, _, run, vectors = self.traced_step.out_info
        with jax.enable_x64(True):
            return jax.eval_shape(functools.partial(snapshot, self.program.step), run, vectors)

    def function(self, measure: Measure) -> Partial:
        """Return a metric as a function of a run's `Snapshot`."""
        if measure not in self._functions:
            self._functions[measure] = measure.function(self.snapshot)
        return self._functions[measure]

    def users_traces(self, name: str, seeds: int | None = None) -> list[jax.stages.Traced]:
        """Return the trace of each of those measures that is a user's."""
        measures = self.measures(name, seeds)
        return [each.traced(self.snapshot) for each in measures if isinstance(each, UsersMeasure)]

    @cached_property
    def metric_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each metric of one run: the largest, if it differs between cells."""
        sizes, shapes = (
            {"feature": self.experiment.features, "episode": self.recording.episodes},
            {},
        )
        for name, metric in self.recording.metrics.items():
            if metric.needs != "state":
                shapes[name] = tuple(sizes[dim] for dim in metric.dims)
            else:
                found = [each.out_info.shape for each in self.users_traces(name)]
                shapes[name] = tuple(map(max, zip((0,) * len(metric.dims), *found, strict=True)))
        return shapes

    def bytes_per_run(self, checkpoints: int) -> int:
        """The state of a run, and what is recorded of it."""
        state = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.one_run))
        recorded = sum(
            math.prod(self.metric_shapes[name]) * (1 if metric.at_the_end else checkpoints)
            for name, metric in self.recording.metrics.items()
        )
        if self.experiment.algorithm.average == "tail":
            recorded += 2 * self.experiment.features * checkpoints
        return state + 8 * recorded


def _is_ordinary(numbers: Any) -> np.ndarray:
    return np.isfinite(numbers) & (np.asarray(numbers) != 0)


def _structure(value: Any) -> Hashable:
    numbers, structure = split(value)
    return structure, tuple(map(np.shape, numbers))


def find_groups(plan: Plan, recording: Recording) -> list[Group]:
    """Sort the cells by what is static in them. Within a case, each sort is a full grid."""

    @functools.cache
    def static(experiment: Experiment) -> Hashable:
        learner = _structure(experiment.learner), experiment.algorithm.average
        return experiment.step, experiment.dtype, experiment.has_sparse_features, learner

    grids: dict[Hashable, dict[Hashable, list[Cell]]] = {}
    for cell in plan.cells:
        along = list(zip(cell.case.axes, cell.indices, strict=True))
        # Settings that vary together with a problem's do not form a grid with it.
        together = tuple(index for axis, index in along if axis.together)
        key = (
            cell.case,
            cell.steps,
            cell.varies_by_seed,
            together,
            static(cell.experiment),
            _structure(cell.step_size),
        )
        row = tuple(index for axis, index in along if axis.key[0] in _LEARNING)
        grids.setdefault(key, {}).setdefault(row, []).append(cell)
    return [Group(list(grid.values()), recording) for grid in grids.values()]
