"""Assembling pieces into a labelled result, in memory or on disk."""

import importlib.metadata
import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import jax
import numpy as np
import xarray as xr

from jaxgtd.errors import InputError
from jaxgtd.sweeps.blocks import Job, Piece
from jaxgtd.sweeps.fingerprint import fingerprint
from jaxgtd.sweeps.folder import RESULT, replacing
from jaxgtd.sweeps.groups import Group
from jaxgtd.sweeps.plan import Plan
from jaxgtd.version import __version__

FORMAT_VERSION = 1
# A smaller result is read whole, so that it outlives its file.
_LAZY_BYTES = 2**26


def versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in ("jaxlib", "numpy", "llvmlite")}
    return {"jaxgtd": __version__, "jax": jax.__version__, **found}


def _plain(value: Any) -> Any:
    """Return a sweep as JSON can hold it: large arrays and objects become a name and a hash."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic) and value.size <= 1000:
        return _plain(value.tolist())
    if isinstance(value, list | tuple | range) and len(value) <= 1000:
        return [_plain(item) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return f"{getattr(value, '__name__', type(value).__name__)} {fingerprint(value)}"


def skeleton(plan: Plan, extras: Mapping[str, Any], attributes: Mapping[str, Any]) -> xr.Dataset:
    """Return the result without its variables over seeds."""
    coordinates = {**plan.layout.coordinates, **plan.mixing_coordinates()}
    coordinates |= {"seed": np.arange(plan.description.seeds), "step": np.array(plan.steps)}
    if "weights" in plan.measures:
        coordinates["feature"] = np.arange(max(cell.features for cell in plan.cells))
    provenance = {
        "format_version": FORMAT_VERSION,
        "sweep": json.dumps(_plain(plan.description.given), ensure_ascii=False),
        "metrics": " ".join(plan.metrics),
        "notes": "\n".join(plan.notes),
        **{f"{name}_version": version for name, version in versions().items()},
    }
    frame = xr.Dataset(extras, coordinates, {**provenance, **attributes})
    # As a variable, text would break arithmetic on the whole result.
    return frame.set_coords({"prediction_reason"} & set(extras))


def variables(plan: Plan) -> dict[str, tuple[dict[str, int], type]]:
    """Return the sizes and type of each variable over seeds."""
    runs = {
        **dict(zip(plan.layout.dims, plan.layout.shape, strict=True)),
        "seed": plan.description.seeds,
    }
    found: dict[str, tuple[dict[str, int], type]] = {}
    for name in plan.measures:
        wide = {"feature": max(cell.features for cell in plan.cells)} if name == "weights" else {}
        found[name] = {**runs, "step": len(plan.steps), **wide}, np.float64
    return found | {"diverged_at": (runs, np.int64)}


def result_bytes(plan: Plan) -> int:
    return sum(8 * math.prod(sizes.values()) for sizes, _ in variables(plan).values())


def place(targets: Mapping[str, Any], group: Group, job: Job, piece: Piece) -> None:
    """Copy a finished piece into arrays, or into a file's datasets."""
    plan = group.plan
    steps = group.checkpoints
    along = slice(start := plan.steps.index(steps[0]), start + len(steps))
    down, across = job.extent(group)
    rows, columns, seeds = job.members(group)
    values = {
        name: np.stack([piece.readings[s][name] for s in steps], axis=2) for name in plan.measures
    }
    # A folder that was carried on may have seen a run diverge at a step that is no longer kept.
    seen = np.array([*steps, 0])[np.searchsorted(steps, piece.diverged_at)]
    diverged = np.where(piece.diverged_at < 0, 0, seen)
    edges = [0, *(np.flatnonzero(np.diff(columns[:across])) + 1).tolist(), across]
    for row in range(down):
        for first, stop in itertools.pairwise(edges):
            cell = group.cells[rows[row]][columns[first]]
            runs = (*plan.layout.place(cell), slice(int(seeds[first]), int(seeds[stop - 1]) + 1))
            for name, block in values.items():
                wide = (slice(0, cell.features),) if name == "weights" else ()
                targets[name][(*runs, along, *wide)] = block[row, first:stop]
            if (new := diverged[row, first:stop]).any():
                # With horizons several blocks share a place, and the shortest that diverged counts.
                old = targets["diverged_at"][runs]
                targets["diverged_at"][runs] = np.where(
                    (old > 0) & ((new == 0) | (old < new)), old, new
                )


def empty_arrays(plan: Plan) -> dict[str, np.ndarray]:
    return {
        name: np.full(tuple(sizes.values()), np.nan if kind is np.float64 else 0, kind)
        for name, (sizes, kind) in variables(plan).items()
    }


def in_memory(frame: xr.Dataset, plan: Plan, arrays: Mapping[str, np.ndarray]) -> xr.Dataset:
    return frame.assign(
        {name: (tuple(sizes), arrays[name]) for name, (sizes, _) in variables(plan).items()}
    )


def write_result(
    path: Path, frame: xr.Dataset, plan: Plan, pieces: Iterable[tuple[Group, Job, Piece]]
) -> None:
    """Write the result a piece at a time. A reader that has the old file open keeps it."""
    with replacing(path) as partial:
        frame.to_netcdf(partial, engine="h5netcdf")
        with h5netcdf.File(partial, "a") as file:
            for name, (sizes, kind) in variables(plan).items():
                fill = np.nan if kind is np.float64 else None
                file.create_variable(name, tuple(sizes), kind, fillvalue=fill)
        with h5py.File(partial, "a") as file:
            targets = {name: file[name] for name in variables(plan)}
            for group, job, piece in pieces:
                place(targets, group, job, piece)


def open_result(path: str | os.PathLike[str]) -> xr.Dataset:
    """Return the result in a folder or a .nc file. A large one is read only as it is used."""
    file = Path(path) / RESULT if Path(path).is_dir() else Path(path)
    if not file.exists():
        raise InputError(f"{file}: there is no such result. Run the sweep to its end first.")
    try:
        result = xr.open_dataset(file, engine="h5netcdf", cache=False)
    except (OSError, ValueError):
        raise InputError(
            f"{file}: it is damaged or is not netCDF-4. Run the sweep again to rewrite it."
        ) from None
    if result.attrs.get("format_version", FORMAT_VERSION + 1) > FORMAT_VERSION:
        result.close()
        raise InputError(f"{file}: it is not from jaxgtd, or is from a newer one.")
    if result.nbytes <= _LAZY_BYTES:
        result.load().close()
    return result
