"""The exact answers of `jaxgtd.solve`, and the mixing that labels a result's cells."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from jaxgtd.errors import Unavailable, optional
from jaxgtd.experiments.base import Entries, Exact, Experiment
from jaxgtd.samplers.source import Sampling
from jaxgtd.sweeps.config.cells import Cell
from jaxgtd.sweeps.planning.layout import Variable, without_constant_dims
from jaxgtd.sweeps.planning.plan import SOLVED_SECTIONS, Plan

Answer = dict[str, Any]
# Further entries of an experiment, given a function that returns the sweep's last step size.
MoreEntries = Callable[[Experiment, Callable[[], float]], Entries]

UNSTATED_STEPS = 2_000_000_000


def _attempted(entries: Entries) -> Answer:
    """Compute each entry. One that is unavailable is None, with the reason under "skipped"."""
    answer: Answer = {}
    for name, compute in entries.items():
        try:
            answer[name] = compute()
        except Unavailable as reason:
            answer[name] = None
            answer.setdefault("skipped", {})[name] = str(reason)
        if isinstance(answer[name], dict) and all(map(callable, answer[name].values())):
            answer[name] = _attempted(answer[name])
    return answer


def _mixing(exact: Exact, sampling: Sampling) -> Entries:
    find = partial(exact.mixing, sampling)
    return {
        "second_eigenvalue": lambda: find().second_eigenvalue,
        "spectral_gap": lambda: 1 - find().second_eigenvalue,
        "period": lambda: find().period,
        "mixing_time": lambda: find().usual_time,
    }


def _last_step_size(cells: list[Cell]) -> float:
    if cells[0].steps == UNSTATED_STEPS:
        raise Unavailable("it depends on the last step size: give steps and [step_size].")
    least = min(float(cell.step_size(np.int32(cell.steps))) for cell in cells)
    if not least > 0:
        raise Unavailable("the last step size is 0.")
    return least


def _answer(plan: Plan, cells: list[Cell], seed: int, more: MoreEntries) -> Answer:
    experiment = cells[0].instances[seed]
    exact = experiment.exact
    labels = [plan.layout.labels(cell, SOLVED_SECTIONS) for cell in cells]
    common = {k: v for k, v in labels[0].items() if all(other.get(k) == v for other in labels)}
    if cells[0].varies_by_seed:
        common["instance"] = seed
    entries = exact.entries() | more(experiment, partial(_last_step_size, cells))
    answer = _attempted(entries | _mixing(exact, Sampling()))
    samplings = {(s.kind, s.hold): s for s in (cell.experiment.sampling for cell in cells)}
    samplers = [
        {"kind": kind, "hold": hold} | _attempted(_mixing(exact, sampling))
        for (kind, hold), sampling in samplings.items()
    ]
    return {"cell": common, "features": experiment.features, **answer, "samplers": samplers}


def exact_answers(plan: Plan, more: MoreEntries) -> list[Answer]:
    """Return each problem's answers, once for each fixed point that the learners have on it."""
    alike: dict[Hashable, list[Cell]] = {}
    for cell in plan.cells:
        alike.setdefault((cell.experiment.task, cell.experiment.exact.solved_as), []).append(cell)
    return [
        _answer(plan, cells, seed, more)
        for cells in alike.values()
        for seed in range(len(cells[0].instances))
    ]


def mixing_coordinates(plan: Plan) -> dict[str, Variable]:
    cells = [cell for cell in plan.cells if not cell.varies_by_seed]
    distinct = dict.fromkeys(cell.experiment for cell in cells)
    if all(optional(cell.experiment.exact.chain) is None for cell in plan.cells):
        return {}
    coordinates = {}
    for name in ("second_eigenvalue", "mixing_time"):
        found = {each: optional(_mixing(each.exact, each.sampling)[name]) for each in distinct}
        table = plan.layout.table((plan.layout.place(c), found[c.experiment]) for c in cells)
        coordinates[name] = without_constant_dims(table, plan.layout.dims)
    return coordinates
