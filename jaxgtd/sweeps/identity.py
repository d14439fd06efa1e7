"""What makes two sweeps the same, so that a folder is only ever carried on by its own."""

import dataclasses
import functools
import hashlib
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from jaxgtd import problems
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.problems.saddle import SaddleProblem
from jaxgtd.sweeps.cells import Cell, Task
from jaxgtd.sweeps.plan import Plan
from jaxgtd.sweeps.problem_section import loaded
from jaxgtd.sweeps.tables import spelling
from jaxgtd.values import canonical

_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_LONGEST = 120


def _is_library(thing: Any) -> bool:
    module = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None) or ""
    file = getattr(sys.modules.get(module), "__file__", None)
    ours = module.split(".")[0] in ("jaxgtd", *sys.builtin_module_names)
    return ours or (file is not None and file.startswith(_LIBRARIES))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _parts(value: Any) -> list[Any]:
    """Return what decides the behaviour of a function, a class or another object."""
    if isinstance(value, types.CodeType):
        return [value.co_code.hex(), value.co_consts, value.co_names]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        closed = [cell.cell_contents for cell in value.__closure__ or ()]
        if _is_library(value):
            return [value.__qualname__, closed if "<locals>" in value.__qualname__ else None]
        names = dict.fromkeys(_names(value.__code__))
        used = {name: value.__globals__[name] for name in names if name in value.__globals__}
        # `helpers.rate` uses the name "rate" from the user's module "helpers".
        theirs = [
            module
            for module in used.values()
            if inspect.ismodule(module) and not _is_library(module)
        ]
        reached = [
            vars(module)[name] for module in theirs for name in names if name in vars(module)
        ]
        return [
            value.__module__,
            value.__code__,
            value.__defaults__,
            value.__kwdefaults__,
            closed,
            used,
            reached,
        ]
    if inspect.isclass(value):
        if _is_library(value):
            return [value.__name__]
        members = {
            k: v
            for k, v in vars(value).items()
            if k in ("__call__", "__post_init__") or not k.startswith(("__", "_abc"))
        }
        return [value.__module__, value.__name__, members, value.__bases__]
    if inspect.ismodule(value):
        return [value.__name__]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if dataclasses.is_dataclass(value):
        return [type(value), dict(_changed_fields(value))]
    return [
        type(value),
        getattr(value, "__name__", None)
        if _is_library(type(value))
        else getattr(value, "__dict__", None),
    ]


def _changed_fields(value: Any) -> Iterator[tuple[str, Any]]:
    # Defaults are left out, so that a release may add a setting without orphaning a folder.
    for field in dataclasses.fields(value):
        item = getattr(value, field.name)
        plain = isinstance(item, str | Real | None) and isinstance(field.default, str | Real | None)
        if not (plain and item == field.default) and field.name != "notes":
            yield field.name, item


def _digest(data: bytes) -> str:
    return "#" + hashlib.sha256(data).hexdigest()[:16]


def fingerprint(value: Any, inside: tuple[int, ...] = ()) -> str:
    """Return text that changes when `value` does: plain values as they are, and others hashed."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return repr(int(value)) if float(value).is_integer() else repr(float(value))  # type: ignore[call-overload]
    if isinstance(value, str | bool | bytes | None):
        return str(value)
    if id(value) in inside:
        return "..."
    inside = (*inside, id(value))
    if sparse.issparse(value):
        entries = value.tocoo()
        return fingerprint((value.shape, *entries.coords, entries.data), inside)
    if hasattr(value, "__array__") and not inspect.isclass(value):
        array = np.asarray(value)
        array = array.astype(np.float64) if array.dtype.kind in "biuf" else array.astype(str)
        return _digest(str(array.shape).encode() + array.tobytes())
    if isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        text = ", ".join(sorted(fingerprint(item, inside) for item in items))
    elif isinstance(value, list | tuple):
        text = ", ".join(fingerprint(item, inside) for item in value)
    elif inspect.isclass(value) and _is_library(value):
        return value.__name__
    else:
        return _digest(fingerprint(_parts(value), inside).encode())
    return f"[{text}]" if len(text) <= _LONGEST else _digest(text.encode())


def _problem_keys(task: Task, plan: Plan) -> Iterator[tuple[str, Any]]:
    problem, section = task.problem, task.section
    name = section.get(spelling(section, "name"))
    yield "fixed_point", task.fixed_point
    if not isinstance(problem, FiniteProblem | SaddleProblem):
        yield "code", type(problem)
        yield from _changed_fields(problem)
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
        for key, value in _changed_fields(problem):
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
    yield "[sampler] ", cell.sampling, lambda: _changed_fields(cell.sampling)
    yield "[algorithm] ", algorithm, lambda: [*common, *_changed_fields(cell.learner)]
    yield "[step_size] ", cell.step_size, lambda: _changed_fields(cell.step_size)


def identity(plan: Plan) -> dict[str, str]:
    """Return every setting that decides the numbers, but for the seeds, steps and checkpoints."""
    values: dict[str, list[str]] = {}
    seen = set()
    for cell in plan.cells:
        place = "" if cell.case.name is None else f"[cases.{cell.case.name}] "
        for section, part, keys in _cell_keys(cell, plan):
            if (place, id(part)) not in seen:
                seen.add((place, id(part)))
                for key, value in keys():
                    values.setdefault(place + section + key, []).append(fingerprint(value))
        values[f"{place}root_seed"], values[f"{place}dtype"] = [str(cell.root_seed)], [cell.dtype]
    found = {
        key: each[0] if len(set(each)) == 1 else fingerprint(each) for key, each in values.items()
    }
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
