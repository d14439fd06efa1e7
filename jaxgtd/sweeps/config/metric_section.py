"""Reading a sweep's `metrics`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgtd import metrics
from jaxgtd.errors import InputError, optional, users_code
from jaxgtd.experiments.base import Experiment
from jaxgtd.metrics import rewards
from jaxgtd.metrics.users import AnyMetric, Log, Metric, OwnMetric, as_array
from jaxgtd.sweeps.config.axes import RESERVED
from jaxgtd.sweeps.config.construct import find, is_import_path
from jaxgtd.values import choice, shown


def _is_free(name: str) -> bool:
    taken = name in RESERVED or name.startswith(("bound_", "predicted_", "asymptotic_"))
    return not taken and bool(re.fullmatch(r"[^\W\d_]\w{0,99}", name))


def _own_metric(name: str, experiments: Sequence[Experiment]) -> OwnMetric | None:
    """Return the method of this name, if some cell has one where no built-in comes before it."""
    built_in = metrics.BUILT_IN.get(name)
    for experiment in experiments:
        method = optional(partial(experiment.own_metric, name))
        if method is None or (built_in and optional(partial(built_in.measure, experiment))):
            continue
        if built_in is None and not _is_free(name):
            raise InputError(f"a result has its own use for the name {name}. Rename the method.")
        with jax.enable_x64(True), users_code(f"the metric {name}"):
            weights = np.zeros(experiment.features)
            rank = jax.eval_shape(lambda x, f=method: as_array(name, f(x)), weights).ndim
        return OwnMetric(name, tuple(f"{name}_{axis}" for axis in range(rank)), built_in)
    return None


def logs_of(experiments: Sequence[Experiment]) -> dict[str, Log]:
    """Return a metric for each log. One may have the name of a reward, which no recursion has."""
    found = {}
    for name, shape in (pair for experiment in experiments for pair in experiment.logs.items()):
        reward = next((metric for metric in rewards.METRICS if metric.name == name), None)
        if reward is None and (name in metrics.BUILT_IN or not _is_free(name)):
            raise InputError(
                f"a log cannot be called {shown(name)}: it needs a new name of letters, digits "
                "and _."
            )
        dims = tuple(f"{name}_{axis}" for axis in range(len(shape)))
        found[name] = Log(name, dims, True if reward and reward.higher_is_better else None)
    return found


def _read_metric(
    label: str | None, entry: Any, folder: Path, experiments: Sequence[Experiment]
) -> AnyMetric:
    if not (callable(entry) or isinstance(entry, Metric) or is_import_path(entry)):
        logs = logs_of(experiments)
        known: dict[str, AnyMetric] = {**metrics.BUILT_IN, **logs}
        own = logs.get(str(entry)) or _own_metric(str(entry), experiments)
        named = own or known[choice("a metric", entry, known)]
        if label not in (None, named.name):
            raise InputError(f"the metric {named.name} cannot be renamed {shown(label)}.")
        return named
    found = find("a metric", entry, {}, folder)
    metric = found if isinstance(found, Metric) else Metric(found)
    metric = metric if label is None else dataclasses.replace(metric, name=label)
    if not _is_free(str(metric.name)):
        raise InputError(
            f"a metric of your own cannot be called {shown(metric.name)}: it needs a new name of "
            "letters, digits and _. Give one with metrics = {name = function}."
        )
    for dim in metric.dims:
        if not (dim == "feature" or _is_free(dim)):
            raise InputError(
                f"the metric {metric.name} cannot have a dimension called {shown(dim)}."
            )
    return metric


def read_metrics(
    given: object, folder: Path, experiments: Sequence[Experiment]
) -> dict[str, AnyMetric]:
    entries = [given] if isinstance(given, str | Metric) or callable(given) else given
    if not isinstance(entries, Mapping | Sequence) or not entries:
        raise InputError(f"metrics must be a list of at least one name, not {shown(given)}.")
    labelled = entries.items() if isinstance(entries, Mapping) else ((None, e) for e in entries)
    found: dict[str, AnyMetric] = {}
    for label, entry in labelled:
        metric = _read_metric(label, entry, folder, experiments)
        if metric.name in found:
            raise InputError(f"the metric {metric.name} is repeated. Give each once.")
        found[str(metric.name)] = metric
    if clash := {dim for metric in found.values() for dim in metric.dims} & set(found):
        raise InputError(f'"{clash.pop()}" names both a metric and a dimension. Rename one.')
    return found
