"""Building the learner and the step size that [algorithm] and [step_size] describe."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optax

from jaxgtd import algorithms
from jaxgtd.algorithms import Learner, StepSize
from jaxgtd.errors import InputError, suggestion, users_code
from jaxgtd.kernels.parameters import split
from jaxgtd.problems import arrays
from jaxgtd.problems.arrays import Floats
from jaxgtd.sweeps.construct import construct, find, is_import_path, parameters
from jaxgtd.sweeps.description import as_section
from jaxgtd.sweeps.names import AVERAGES
from jaxgtd.sweeps.problem_section import loaded
from jaxgtd.sweeps.tables import spelling
from jaxgtd.values import canonical, choice, count, number, settings, shown

_COMMON = ("name", "average", "initial_weights")
_BOOTSTRAPS = ("sampled", "expected", "greedy")
_OPTIMIZERS = {
    name: getattr(optax, name) for name in ("sgd", "adagrad", "rmsprop", "adam", "amsgrad")
}
_SCHEDULES = {
    name: getattr(optax, name) for name in dir(optax) if name.endswith(("_schedule", "_decay"))
}


@dataclass(frozen=True, eq=False)
class Algorithm:
    """A learner, with the settings that every learner has."""

    learner: Any
    average: str
    initial_weights: Floats | None
    given: frozenset[str]

    @property
    def controls(self) -> bool:
        return hasattr(self.learner, "act")

    @property
    def has_step_size(self) -> bool:
        return getattr(self.learner, "has_step_size", True)

    @property
    def trace_decay(self) -> float:
        return float(getattr(self.learner, "trace_decay", None) or 0)

    @property
    def traces(self) -> bool:
        return bool(self.trace_decay or getattr(self.learner, "emphatic", False))

    @property
    def radius(self) -> float | None:
        radius = getattr(self.learner, "radius", None)
        return None if radius is None or radius == float("inf") else float(radius)

    def for_horizon(self, steps: int) -> "Algorithm":
        """Return the algorithm with the horizon's factor moved into its own schedules."""
        own = {
            field.name: getattr(self.learner, field.name)
            for field in dataclasses.fields(self.learner)
        }
        tuned = {
            k: v.for_horizon(steps)
            for k, v in own.items()
            if isinstance(v, StepSize) and v.horizon_power
        }
        return (
            dataclasses.replace(self, learner=dataclasses.replace(self.learner, **tuned))
            if tuned
            else self
        )


@functools.lru_cache(maxsize=256)
def _library_made(factory: Any, items: tuple[tuple[str, Hashable], ...]) -> Any:
    # Equal settings must give the same closure, or each cell would compile for itself.
    return construct(factory, dict(items))


def _setting(parameter: inspect.Parameter, value: Any, folder: Path) -> Any:
    wants = "StepSize" in str(parameter.annotation) or isinstance(parameter.default, StepSize)
    wants |= parameter.name.endswith("step_size") and isinstance(value, Mapping)
    if wants and value is not None:
        return build_step_size(as_section("step_size", value), folder)
    return _part(parameter.name, loaded(value, folder), folder)


def _part(key: str, value: Any, folder: Path) -> Any:
    """Return a setting that may itself be an object: a schedule, an optimizer or a policy."""
    library = {"optimizer": _OPTIMIZERS, "schedule": _SCHEDULES}.get(key, {})
    if library and isinstance(value, str) and canonical(value) == "none":
        return None
    if not isinstance(value, Mapping):
        if not (
            is_import_path(value) or (library and isinstance(value, str)) or inspect.isclass(value)
        ):
            return value
        value = {"name": value}
    rest = dict(value)
    if spelling(rest, "name") not in rest:
        raise InputError(f"{key} is a table, so it needs a name.")
    name = rest.pop(spelling(rest, "name"))
    if not library and isinstance(name, str) and not is_import_path(name):
        if rest:
            raise InputError(f"the settings of {key} {shown(name)} go beside it, not inside it.")
        return name
    target = find(key, name, library, folder)
    if not getattr(target, "__module__", "").startswith("optax") or not inspect.isroutine(target):
        return construct(target, rest) if rest or inspect.isclass(target) else target
    if "learning_rate" in parameters(target):
        rest.setdefault(spelling(rest, "learning_rate"), 1.0)
    if isinstance(changes := rest.get(name := spelling(rest, "boundaries_and_scales")), Mapping):
        with users_code(f"reading {name}"):  # TOML's keys are text
            rest[name] = {count("a boundary", float(t), least=0): by for t, by in changes.items()}
    if not all(isinstance(item, Hashable) for item in rest.values()):
        return construct(target, rest)
    return (
        _library_made(target, tuple(rest.items()))
        if "<locals>" not in target.__qualname__
        else target
    )


def build_step_size(section: Mapping[str, Any], folder: Path) -> StepSize:
    given = settings(section, parameters(StepSize))
    if "scale" not in given and "schedule" not in given:
        raise InputError("the step size's scale is missing.")
    if isinstance(given.get("schedule"), StepSize):
        return construct(given.pop("schedule"), given)
    if "schedule" in given:
        given["schedule"] = _part("schedule", given["schedule"], folder)
    return construct(StepSize, given)


def _check_learner(learner: Any) -> None:
    name = type(learner).__name__
    if not isinstance(learner, Learner):
        raise InputError(f"{name} needs the methods init, update and estimate.")
    try:
        hash(split(learner)[1])
    except TypeError:
        raise InputError(
            f"a field of {name} is a list or a dict. Use a tuple or an array."
        ) from None
    # These members mean something to jaxgtd, whoever wrote the learner.
    for member in ("radius", "trace_decay"):
        value = getattr(learner, member, None)
        if value is not None and not (isinstance(value, float) and value == math.inf):
            number(f"{name}.{member}", value, least=0)
    if (bootstrap := getattr(learner, "bootstrap", "sampled")) not in _BOOTSTRAPS and hasattr(
        learner, "act"
    ):
        hint = suggestion(canonical(bootstrap), _BOOTSTRAPS)
        raise InputError(f"{name}.bootstrap cannot be {shown(bootstrap)}. {hint}")


def build_algorithm(section: Mapping[str, Any], folder: Path) -> Algorithm:
    if spelling(section, "name") not in section:
        raise InputError(f"name is missing. {suggestion('', algorithms.BUILT_IN)}")
    name = section[spelling(section, "name")]
    factory = find("name", name, algorithms.BUILT_IN, folder)
    if not dataclasses.is_dataclass(factory):
        raise InputError(
            f"{shown(name)} must be a frozen dataclass, whose fields are its settings."
        )
    own = parameters(factory)
    elsewhere = {key for other in algorithms.BUILT_IN.values() for key in parameters(other)}
    for key in map(canonical, section):
        if key in elsewhere and key not in map(canonical, own):
            label = (
                name if isinstance(name, str) else getattr(name, "__name__", type(name).__name__)
            )
            raise InputError(
                f'{label} has no setting "{key}". To give learners different settings, put each '
                "under its own [cases.NAME]."
            )
    given = settings(section, (*own, *_COMMON))
    learner = construct(
        factory,
        {k: _setting(own[k], v, folder) for k, v in given.items() if k in own and k != "name"},
    )
    _check_learner(learner)
    weights = loaded(given.get("initial_weights"), folder)
    algorithm = Algorithm(
        learner,
        choice("average", given.get("average", "none"), AVERAGES)
        if "average" not in own
        else "none",
        None if weights is None else arrays.vector("initial_weights", weights),
        frozenset(given),
    )
    if algorithm.average != "none" and not algorithm.has_step_size:
        raise InputError(
            f"{type(learner).__name__} uses all its samples already, so it takes no average."
        )
    return algorithm
