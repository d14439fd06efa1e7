"""What makes two sweeps the same, so that a folder is only ever carried on by its own."""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from jaxgtd import problems
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.problems.saddle import SaddleProblem
from jaxgtd.sweeps.cells import Cell, Task
from jaxgtd.sweeps.fingerprint import changed_fields, fingerprint
from jaxgtd.sweeps.plan import Plan
from jaxgtd.sweeps.problem_section import loaded
from jaxgtd.sweeps.tables import spelling
from jaxgtd.values import canonical


def _problem_keys(task: Task, plan: Plan) -> Iterator[tuple[str, Any]]:
    problem, section = task.problem, task.section
    name = section.get(spelling(section, "name"))
    yield "fixed_point", task.fixed_point
    if not isinstance(problem, FiniteProblem | SaddleProblem):
        yield "code", type(problem)
        yield from changed_fields(problem)
    elif isinstance(name, str) and canonical(name) in problems.BUILT_IN:
        # By its settings: a built-in's arrays may differ in the last bit between a cluster's nodes.
        known = inspect.signature(problems.BUILT_IN[canonical(name)]).parameters
        defaults = {"laziness": 0, "feature_scale": 1} | {k: p.default for k, p in known.items()}
        for key, given in section.items():
            value = loaded(given, plan.description.folder)
            value = canonical(value) if isinstance(value, str) else value
            if fingerprint(value) != fingerprint(defaults.get(canonical(key))):
                yield canonical(key), value
    else:
        for key, value in changed_fields(problem):
            yield {"edges": "transitions or rewards"}.get(key, key.removeprefix("given_")), value


def _cell_keys(cell: Cell, plan: Plan) -> Iterator[tuple[str, Any, Any]]:
    """Yield each part of a cell: its section, the object it came from, and its keys."""
    algorithm = cell.algorithm
    common = [
        ("name or code", type(cell.learner)),
        ("average", algorithm.average),
        ("initial_weights", algorithm.initial_weights),
    ]
    yield "[problem] ", cell.task, lambda: _problem_keys(cell.task, plan)
    yield "[sampler] ", cell.sampling, lambda: changed_fields(cell.sampling)
    yield "[algorithm] ", algorithm, lambda: [*common, *changed_fields(cell.learner)]
    yield "[step_size] ", cell.step_size, lambda: changed_fields(cell.step_size)


def identity(plan: Plan) -> dict[str, str]:
    """Return every setting that decides the numbers, but for the seeds, steps and checkpoints."""
    found: dict[str, str] = {}
    values: dict[tuple[str, str], dict[int, str]] = {}
    seen: set[tuple[str, int]] = set()
    parts: Counter[str] = Counter()
    for cell in plan.cells:
        place = "" if cell.case.name is None else f"[cases.{cell.case.name}] "
        for section, part, keys in _cell_keys(cell, plan):
            if (place, id(part)) not in seen:
                seen.add((place, id(part)))
                for key, value in keys():
                    each = values.setdefault((place + section, key), {})
                    each[parts[place + section]] = fingerprint(value)
                parts[place + section] += 1
        found[f"{place}root_seed"], found[f"{place}dtype"] = str(cell.root_seed), cell.dtype
    for (section, key), each in values.items():
        column = [each.get(number, "the default") for number in range(parts[section])]
        found[section + key] = column[0] if len(set(column)) == 1 else fingerprint(column)
    for number, case in enumerate(plan.description.cases):
        axes = [f"{'.'.join(axis.key)} = {fingerprint(axis.labels)}" for axis in case.axes]
        found["the axes" if case.name is None else f"case {number + 1}"] = "; ".join(
            filter(None, [case.name, *axes])
        )
    found["metrics"] = ", ".join(sorted(plan.measures))
    return found | {
        f"the metric {k}": fingerprint(v) for k, v in plan.metrics.items() if v is not None
    }


def difference(stored: Mapping[str, str], wanted: Mapping[str, str]) -> str | None:
    """Return the first way in which two identities differ, in words."""
    # The default metrics follow from the other settings, so those are named first.
    for key in sorted({**stored, **wanted}, key=lambda key: key == "metrics"):
        old, new = (side.get(key) or "the default" for side in (stored, wanted))
        if old != new:
            return f"{key} has changed" if "#" in old + new else f"{key} was {old} and is now {new}"
    return None
