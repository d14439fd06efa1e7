"""Reading a sweep file or dict into cases and axes."""

import dataclasses
import math
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxgtd import limits
from jaxgtd.errors import InputError, located, suggestion
from jaxgtd.kernels.parameters import changed_fields
from jaxgtd.problems.files import check_bytes, reading
from jaxgtd.problems.finite import FiniteProblem
from jaxgtd.sweeps.config.axes import Axis, leader_of, read_axes
from jaxgtd.sweeps.config.checkpoints import Rule, read_rule
from jaxgtd.sweeps.config.tables import Table, holds, is_section, merged, nested
from jaxgtd.values import canonical, choice, count, settings, shown

SweepLike = str | os.PathLike[str] | Mapping[str, Any]

FORMAT_VERSION = 1
SECTIONS = ("problem", "sampler", "algorithm", "recursion", "step_size")
PROBLEM_SOURCES = ("name", "file", "gymnasium", "gymnax")
_PER_CELL = ("steps", "root_seed", "dtype")
_SHARED = (
    "seeds",
    "checkpoints",
    "metrics",
    "episodes",
    "bounds",
    "predictions",
    "cases",
    "format_version",
)


@dataclass(frozen=True, eq=False)
class Case:
    name: str | None
    table: Table  # the sections, and steps, root_seed and dtype
    axes: tuple[Axis, ...]

    @property
    def free_axes(self) -> list[Axis]:
        """The axes that have a dimension of their own. The cells are all their combinations."""
        return [axis for axis in self.axes if leader_of(axis, self.axes) is axis]


@dataclass(frozen=True, eq=False)
class Description:
    origin: str  # what messages call the sweep
    folder: Path  # what its paths are relative to
    given: Mapping[str, Any]
    seeds: int
    checkpoints: Rule | None
    metrics: object
    episodes: int
    bounds: object
    predictions: str | None  # "exact" or "estimated"; by default the caller chooses
    cases: tuple[Case, ...]


def describe(sweep: SweepLike) -> Description:
    if isinstance(sweep, Mapping):
        return read_description(sweep, "sweep", Path.cwd())
    if not isinstance(sweep, str | os.PathLike):
        raise InputError(f"a sweep is the path of a .toml file or a dict, not {shown(sweep)}.")
    path = Path(sweep).expanduser()
    with reading(path, "TOML"):
        check_bytes(path.stat().st_size, limits.SWEEP_BYTES)
        given = tomllib.loads(path.read_text("utf-8-sig"))
    return read_description(given, str(path), path.absolute().parent)


def read_description(given: Mapping[str, Any], origin: str, folder: Path) -> Description:
    with located(origin):
        top = settings(nested(given), (*SECTIONS, *_PER_CELL, *_SHARED, "sweep"))
        if count("format_version", top.get("format_version", 1)) > FORMAT_VERSION:
            raise InputError("its format is newer than this jaxgtd reads. Upgrade jaxgtd.")
        base = _case(None, Case(None, {}, ()), {k: v for k, v in top.items() if k not in _SHARED})
        cases = tuple(_cases(top["cases"], base)) if "cases" in top else (base,)
        cells = sum(math.prod(len(axis.values) for axis in case.free_axes) for case in cases)
        seeds = count("seeds", top.get("seeds", 256), most=limits.RUNS)
        count("the number of cells", cells, most=limits.CELLS)
        count("the number of runs (cells × seeds)", cells * seeds, most=limits.RUNS)
        rule = read_rule(top["checkpoints"]) if "checkpoints" in top else None
        episodes = count("episodes", top.get("episodes", 500), most=limits.EPISODES)
        theory = top.get("predictions")
        theory = None if theory is None else choice("predictions", theory, ("exact", "estimated"))
    metrics, bounds = top.get("metrics"), top.get("bounds")
    return Description(origin, folder, given, seeds, rule, metrics, episodes, bounds, theory, cases)


def _cases(table: object, base: Case) -> list[Case]:
    if not isinstance(table, Mapping) or not table:
        raise InputError("cases must hold at least one table, such as [cases.mine].")
    cases = []
    for name, changes in table.items():
        with located(f"[cases.{name}]"):
            changes = settings(changes, (*SECTIONS, *_PER_CELL, *_SHARED, "sweep"))
            if shared := [key for key in changes if key in _SHARED]:
                raise InputError(f"all cases share {shared[0]}: set it at the top of the sweep.")
            cases.append(_case(name, base, changes))
    return cases


def _case(name: str | None, base: Case, changes: Table) -> Case:
    """Lay `changes` over `base`. A fixed value replaces an axis over it, and the reverse."""
    own = list(read_axes(changes.pop("sweep", {})))
    for axis in own:
        _check_axis(axis)
    changes = {k: as_section(k, v) if k in SECTIONS else v for k, v in changes.items()}
    keys = {axis.key for axis in own}
    table, inherited = dict(base.table), list(base.axes)
    if any(holds(changes, ("problem", k)) or ("problem", k) in keys for k in PROBLEM_SOURCES):
        kept = table.get("problem", {}).items()
        table["problem"] = {k: v for k, v in kept if k not in PROBLEM_SOURCES}
        keys |= {("problem", source) for source in PROBLEM_SOURCES}
    for one, other in (("algorithm", "recursion"), ("recursion", "algorithm")):
        if holds(changes, (one, "name")) or (one, "name") in keys:
            table.pop(other, None)
            inherited = [axis for axis in inherited if axis.key[0] != other]
    inherited = [a for a in inherited if a.key not in keys and not holds(changes, a.key)]
    axes = (*inherited, *own)
    lengths = {".".join(axis.key): len(axis.values) for axis in axes if axis.together}
    if len(set(lengths.values())) > 1 or "steps" in lengths:
        raise InputError(
            f"[sweep.together] needs lists of one length, and no steps, not {lengths}."
        )
    return Case(name, merged(giving_way(table, changes), changes), axes)


def giving_way(table: Table, changes: Table) -> Table:
    """Return `table` without the settings that an object among `changes` already makes.

    A schedule given whole makes them all. A learner or problem makes those not at their defaults.
    """
    table = dict(table)
    step_size = changes.get("step_size", {})
    if len(step_size) == 1 and callable(step_size.get("schedule")):
        table.pop("step_size", None)
    for section in ("problem", "algorithm", "recursion"):
        made = changes.get(section, {}).get("name")
        if dataclasses.is_dataclass(made) and not isinstance(made, type | FiniteProblem):
            own = {canonical(key) for key, _ in changed_fields(made)}
            kept = table.get(section, {}).items()
            table[section] = {key: value for key, value in kept if key not in own}
    return table


def _check_axis(axis: Axis) -> None:
    head, dotted = axis.key[0], ".".join(axis.key)
    if head in _SHARED:
        raise InputError(f"[sweep] {dotted}: all cells share {head}, so it cannot be an axis.")
    if head not in (SECTIONS if len(axis.key) > 1 else _PER_CELL):
        if len(axis.key) > 1:
            raise InputError(
                f"[sweep] {dotted}: there is no such section. {suggestion(head, SECTIONS)}"
            )
        raise InputError(f"[sweep] {dotted}: name a section and a setting, as in step_size.scale.")


def as_section(name: str, value: object) -> Table:
    """Return a section as a table, if it was given as one value."""
    if is_section(value):
        return dict(value)
    if name == "step_size":
        return {"schedule" if callable(value) else "scale": value}
    is_path = name == "problem" and isinstance(value, str | os.PathLike)
    if is_path and Path(str(value)).suffix.lower() in (".json", ".npz", ".csv"):
        return {"file": value}
    return {"kind" if name == "sampler" else "name": value}
