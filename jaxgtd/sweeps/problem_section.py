"""Building the problem that a sweep's [problem] section describes."""

import dataclasses
import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from scipy import sparse

from jaxgtd import problems
from jaxgtd.errors import InputError, located
from jaxgtd.problems import Environment, Problem
from jaxgtd.problems.edges import lazier
from jaxgtd.problems.files import KEYS, read_array, read_problem
from jaxgtd.problems.finite import FiniteProblem, finite_problem
from jaxgtd.problems.saddle import SaddleProblem
from jaxgtd.problems.toy_text import toy_text
from jaxgtd.sweeps.construct import construct, find, local_path, parameters
from jaxgtd.sweeps.description import PROBLEM_SOURCES, read_description
from jaxgtd.sweeps.tables import spelling
from jaxgtd.values import canonical, count, number, settings, shown


def _is_array_file(value: object) -> bool:
    return isinstance(value, str | Path) and str(value).lower().endswith(".npy")


def _is_array(value: Any) -> bool:
    return (
        isinstance(value, list | tuple) or sparse.issparse(value) or getattr(value, "ndim", 0) > 0
    )


def loaded(value: Any, folder: Path) -> Any:
    """Return the array that `value` names if it is the path of a .npy file, or else `value`."""
    return read_array(local_path(value, folder)) if _is_array_file(value) else value


def build_problem(section: Mapping[str, Any], folder: Path) -> Problem:
    given = {key: loaded(value, folder) for key, value in section.items()}
    source = {
        key: given.pop(spelling(given, key))
        for key in PROBLEM_SOURCES
        if spelling(given, key) in given
    }
    if len(source) > 1:
        raise InputError(f"{' and '.join(source)} each choose the problem. Keep one.")
    keys: Any = {}
    path = local_path(source["file"], folder) if "file" in source else None
    if path is not None:
        keys = {key: loaded(value, path.parent) for key, value in read_problem(path).items()}
    elif "gymnasium" in source:
        keys = toy_text(source["gymnasium"], given.pop(spelling(given, "options"), {}))
    elif "name" in source:
        keys = _named(find("name", source["name"], problems.BUILT_IN, folder), given)
    elif not given:
        raise InputError('give a file, a name such as "garnet", a gymnasium id, or the arrays.')
    if not isinstance(keys, Mapping):
        return _adjusted(keys, given)
    changes = settings(given, KEYS if source else (*KEYS, *PROBLEM_SOURCES))
    keys = settings(keys, KEYS)
    if "edges" in changes or "transitions" in changes:
        keys = {key: value for key, value in keys.items() if key not in ("edges", "transitions")}
    if "features" in changes:
        keys.pop("action_features", None)
    with located(source["file"]) if path else nullcontext():
        problem = finite_problem(**{**keys, **changes})
    return problem


def _named(factory: Any, given: dict[str, Any]) -> Any:
    """Call the factory with its own settings, and leave in `given` those of a problem file."""
    if isinstance(factory, FiniteProblem | SaddleProblem):
        return factory
    known = parameters(factory)
    own_names = set(map(canonical, known))
    is_environment = hasattr(factory, "reset")
    own = {}
    for key in list(given):
        name = canonical(key)
        overrides = name in KEYS and (name not in own_names or _is_array(given[key]))
        if is_environment or not overrides:
            own[key] = given.pop(key)
    settings(own, known if is_environment else {*known, *KEYS})
    return construct(factory, own)


def _adjusted(problem: Any, given: Mapping[str, Any]) -> Problem:
    """Check a problem that came ready built, and apply the few settings that it can still take."""
    if isinstance(problem, FiniteProblem):
        changes = settings(given, ("discount", "laziness"))
        discount = number("discount", changes.get("discount", problem.discount), least=0, most=1)
        if discount == 1 and not problem.episodic:
            raise InputError("discount is 1 but no episode ends. Lower it.")
        edges = lazier(
            problem.edges, number("laziness", changes.get("laziness", 0), least=0, below=1)
        )
        return dataclasses.replace(problem, edges=edges, discount=discount) if changes else problem
    settings(given, ())
    if isinstance(problem, SaddleProblem):
        return problem
    if not isinstance(problem, Environment) or not dataclasses.is_dataclass(problem):
        raise InputError(
            f"{shown(problem)} is not a problem. Expected the keys of a problem file, or a frozen "
            "dataclass with actions, discount, reset, step and features."
        )
    count("actions", problem.actions)
    number("discount", problem.discount, least=0, most=1)
    return problem


def load_problem(problem: str | os.PathLike[str] | Mapping[str, Any], **settings: Any) -> Problem:
    """Return a problem from a built-in's name, a file's path, or a dict like a [problem] section.

    >>> load_problem("garnet", states=10, features=3).features.shape
    (10, 3)
    """
    description = read_description({"problem": problem}, "problem", Path.cwd())
    return build_problem({**description.cases[0].table["problem"], **settings}, Path.cwd())
