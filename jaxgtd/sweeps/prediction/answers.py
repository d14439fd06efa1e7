"""The exact answers of `jaxgtd.solve`, and the mixing that labels a result's cells."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from jaxgtd.errors import Unavailable
from jaxgtd.experiments.base import optional
from jaxgtd.samplers.source import Sampling
from jaxgtd.sweeps.config.cells import Cell
from jaxgtd.sweeps.planning.plan import SOLVED_SECTIONS, Plan
from jaxgtd.theory.chains.mixing import Mixing

Answer = dict[str, Any]

UNSTATED_STEPS = 2_000_000_000


def _attempted(entries: Mapping[str, Callable[[], Any]]) -> Answer:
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


def _mixing(find: Callable[[], Mixing]) -> dict[str, Callable[[], Any]]:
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


def _answer(plan: Plan, cells: list[Cell], seed: int) -> Answer:
    experiment = cells[0].instances[seed]
    labels = [plan.layout.labels(cell, SOLVED_SECTIONS) for cell in cells]
    common = {k: v for k, v in labels[0].items() if all(other.get(k) == v for other in labels)}
    if cells[0].varies_by_seed:
        common["instance"] = seed
    entries = experiment.answers(partial(_last_step_size, cells))
    answer = _attempted(entries | _mixing(partial(experiment.mixing, Sampling())))
    samplings = {
        (c.experiment.sampling.kind, c.experiment.sampling.hold): c.experiment.sampling
        for c in cells
    }
    samplers = [
        {"kind": kind, "hold": hold} | _attempted(_mixing(partial(experiment.mixing, sampling)))
        for (kind, hold), sampling in samplings.items()
    ]
    return {"cell": common, "features": experiment.features, **answer, "samplers": samplers}


def exact_answers(plan: Plan) -> list[Answer]:
    """Return each problem's answers, once for each fixed point that the learners have on it."""
    alike: dict[Any, list[Cell]] = {}
    for cell in plan.cells:
        alike.setdefault((cell.experiment.task, cell.experiment.solved_as), []).append(cell)
    return [
        _answer(plan, cells, seed)
        for cells in alike.values()
        for seed in range(len(cells[0].instances))
    ]


def mixing_coordinates(plan: Plan) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    def value(name: str, cell: Cell) -> float:
        if cell.varies_by_seed:
            return np.nan
        return cell.experiment.once(
            (name, cell.experiment), lambda: optional(_mixing(cell.experiment.mixing)[name], np.nan)
        )

    return {
        name: plan.layout.coordinate(partial(value, name))
        for name in ("second_eigenvalue", "mixing_time")
    }
