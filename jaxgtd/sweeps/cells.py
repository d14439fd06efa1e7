"""Every combination of a sweep's axes, built and checked."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import jax
import numpy as np

from jaxgtd import limits
from jaxgtd.algorithms import StepSize
from jaxgtd.errors import InputError, located, users_code
from jaxgtd.problems import Problem, arrays
from jaxgtd.problems.arrays import Floats
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.problems.saddle import SaddleProblem
from jaxgtd.samplers.continuous import ContinuousWorld
from jaxgtd.samplers.source import Sampling, check_sampling
from jaxgtd.sweeps.construct import construct
from jaxgtd.sweeps.description import Case, Description, giving_way
from jaxgtd.sweeps.learner_section import Algorithm, build_algorithm, build_step_size
from jaxgtd.sweeps.problem_section import build_problem, loaded
from jaxgtd.sweeps.tables import Table, frozen, merged, spelling, wrapped
from jaxgtd.sweeps.trials import try_environment, try_policy
from jaxgtd.values import choice, count


@dataclass(frozen=True, eq=False)
class Task:
    """A problem, with the θ* that the user gives for it, if any."""

    problem: Problem
    fixed_point: Floats | None
    section: Table

    @cached_property
    def _sizes(self) -> dict[bool, int]:
        return {}

    def features(self, control: bool) -> int:
        """Return how many weights a learner has."""
        problem = self.problem
        if isinstance(problem, SaddleProblem):
            return problem.x_size + problem.y_size
        if isinstance(problem, FiniteProblem):
            return (problem.action_features if control else problem.features).shape[-1]
        if control not in self._sizes:
            world = ContinuousWorld(problem, "float32")
            describe = world.action_features if control else world.features
            with users_code(type(problem).__name__), jax.enable_x64(False):
                words = np.zeros(2, np.uint32)
                shape = jax.eval_shape(lambda w: describe(world.reset(w)), words).shape
            if shape[:-1] != ((problem.actions,) if control else ()) or not shape:
                wanted = "[actions, d]" if control else "[d]"
                raise InputError(f"the features have shape {list(shape)}, but must be {wanted}.")
            self._sizes[control] = count("the number of features", shape[-1], most=limits.FEATURES)
        return self._sizes[control]


@dataclass(frozen=True, eq=False)
class Cell:
    case: Case
    indices: tuple[int, ...]  # along each of the case's axes
    task: Task
    sampling: Sampling
    algorithm: Algorithm
    step_size: StepSize  # with the horizon's factor in its scale
    steps: int
    root_seed: int
    dtype: str

    @property
    def problem(self) -> Problem:
        return self.task.problem

    @property
    def learner(self) -> Any:
        return self.algorithm.learner

    @property
    def features(self) -> int:
        return self.task.features(self.algorithm.controls)

    @property
    def initial_weights(self) -> Floats:
        """The algorithm's, or else the problem's own if they fit, or else zeros."""
        if self.algorithm.initial_weights is not None:
            return self.algorithm.initial_weights
        own = getattr(self.problem, "initial_weights", None)
        return (
            np.zeros(self.features)
            if own is None or len(own) != self.features
            else np.asarray(own, float)
        )


class _Builder:
    """Builds each distinct section once."""

    def __init__(self, description: Description) -> None:
        self.folder = description.folder
        self.built: dict[Hashable, Any] = {}
        self.entries = 0

    def _once(self, name: str, section: Table, build: Callable[[], Any], *more: Hashable) -> Any:
        key = name, frozen(section), more
        if key not in self.built:
            with located(f"[{name}]"):
                self.built[key] = build()
        return self.built[key]

    def _task(self, section: Table) -> Task:
        rest = dict(section)
        given = loaded(rest.pop(spelling(rest, "fixed_point"), None), self.folder)
        problem = build_problem(rest, self.folder)
        try_environment(problem)
        finite = getattr(problem, "chain", problem)
        if isinstance(finite, FiniteProblem):
            held: Any = (*finite.edges, finite.given_features, finite.given_action_features)
            self.entries += sum(np.size(array) for array in held)
            count("the number of entries in all problems", self.entries, most=limits.ARRAY_ENTRIES)
        return Task(problem, None if given is None else arrays.vector("fixed_point", given), rest)

    def cell(self, case: Case, indices: tuple[int, ...]) -> Cell:
        swept = [wrapped(a.path, a.values[i]) for a, i in zip(case.axes, indices, strict=True)]
        table = reduce(merged, swept, reduce(giving_way, swept, case.table))
        table = {
            name: table.get(spelling(table, name), default) for name, default in _DEFAULTS.items()
        }
        if table["steps"] is None:
            raise InputError("steps is missing: say how many updates each run makes.")
        steps = count("steps", table["steps"], most=limits.STEPS)
        problem, sampler, learner, step = (
            table[k] for k in ("problem", "sampler", "algorithm", "step_size")
        )
        algorithm = self._once("algorithm", learner, lambda: build_algorithm(learner, self.folder))
        algorithm = self._once("algorithm", learner, partial(algorithm.for_horizon, steps), steps)
        step = step or ({} if algorithm.has_step_size else {"scale": 1.0})
        dtype = table["dtype"]
        cell = Cell(
            case,
            indices,
            self._once("problem", problem, lambda: self._task(problem)),
            self._once("sampler", sampler, lambda: construct(Sampling, sampler)),
            algorithm,
            self._once(
                "step_size",
                step,
                lambda: build_step_size(step, self.folder).for_horizon(steps),
                steps,
            ),
            steps,
            count("root_seed", table["root_seed"], least=0, most=2**64 - 1),
            choice("dtype", getattr(dtype, "__name__", str(dtype)), ("float32", "float64")),
        )
        _check(cell)
        trial = partial(try_policy, algorithm, cell.problem, cell.initial_weights)
        self._once("algorithm", {}, trial, algorithm, cell.task)
        return cell


_DEFAULTS: Table = {"steps": None, "root_seed": 0, "dtype": "float32"}
_DEFAULTS |= {"problem": {}, "sampler": {}, "algorithm": {}, "step_size": {}}


def _check(cell: Cell) -> None:
    """Refuse parts that do not fit together."""
    algorithm, problem, name = cell.algorithm, cell.problem, type(cell.learner).__name__
    solves_saddles = bool(getattr(cell.learner, "solves_saddles", None))
    if isinstance(problem, SaddleProblem) != solves_saddles:
        raise InputError(
            f'{name} does not suit this problem: saddle problems, and only they, take "gda".'
        )
    check_sampling(problem, cell.sampling)
    if (broken := cell.sampling.breaks_trajectory) and (algorithm.controls or algorithm.traces):
        need = "chooses its own actions" if algorithm.controls else "keeps a trace"
        raise InputError(
            f"[sampler] {broken} breaks the trajectory, but {name} {need}. "
            "To slow its mixing, use the problem's laziness."
        )
    time_limit = getattr(problem, "time_limit", 0)
    if algorithm.traces and time_limit:
        raise InputError(f"{name}'s trace would run on past the problem's time_limit. Remove one.")
    with located("[problem]"):
        size = cell.features
    own = None if algorithm.controls else getattr(problem, "initial_weights", None)
    vectors = {"[algorithm] initial_weights": algorithm.initial_weights}
    vectors |= {"[problem] initial_weights": own, "[problem] fixed_point": cell.task.fixed_point}
    for key, vector in vectors.items():
        if vector is not None and len(vector) != size:
            raise InputError(f"{key} has {len(vector)} entries, but there are {size} features.")
    if cell.dtype == "float32" and not 1e-37 < cell.step_size.scale < 1e38:
        raise InputError(f"[step_size] scale {cell.step_size.scale:g} is out of float32's range.")


def _check_settings_used(cells: list[Cell]) -> None:
    algorithms = {cell.algorithm for cell in cells}
    unused = set.intersection(*(getattr(a.learner, "_unused", set)() for a in algorithms))
    if ignored := sorted(unused & cells[0].algorithm.given):
        raise InputError(
            f"[algorithm] {ignored[0]} has no effect on the chosen policy. Remove it, or put each "
            "policy under its own [cases.NAME]."
        )
    if not any(a.has_step_size for a in algorithms) and any(
        a.key[0] == "step_size" for a in cells[0].case.axes
    ):
        name = type(cells[0].learner).__name__
        raise InputError(f"{name} has no step size to sweep. Put that axis in the other cases.")


def _case_cells(builder: _Builder, case: Case) -> Iterator[Cell]:
    for indices in itertools.product(*(range(len(axis.values)) for axis in case.axes)):
        yield builder.cell(case, indices)


def expand(description: Description) -> list[Cell]:
    """Return the cells, case by case, with the last axis changing fastest."""
    builder, cells = _Builder(description), []
    for case in description.cases:
        with nullcontext() if case.name is None else located(f"[cases.{case.name}]"):
            found = list(_case_cells(builder, case))
            _check_settings_used(found)
        cells += found
    return cells
