"""`run`: from a sweep's description to its result."""

import os
from pathlib import Path

import xarray as xr

from jaxgtd.papers.theorems import bounds
from jaxgtd.sweeps.config.description import SweepLike
from jaxgtd.sweeps.driver import check_sweep, execute
from jaxgtd.sweeps.execution.work import RunOptions


def run(
    sweep: SweepLike,
    out: str | os.PathLike[str] | None = None,
    *,
    engine: str = "auto",
    device: str | None = None,
    threads: int | None = None,
    fresh: bool = False,
    scheduler: object = None,
    progress: bool = False,
) -> xr.Dataset:
    """Run a sweep, and return each metric over (axes..., seed, step).

    Args:
        sweep: The path of a sweep file, or a dict shaped like one.
        out: A folder to save the result in. The same call then resumes or extends it.
        engine: "fused", "xla", or "auto" for the faster one that can run the step.
        device: "cpu" or "gpu"; by default a GPU if JAX has one.
        threads: How many blocks of runs are in flight; by default one for each core.
        fresh: Discard what jaxgtd wrote in `out`, and start again.
        scheduler: A Dask client, or its scheduler's address.
        progress: Show a progress bar.

    >>> sweep = {"steps": 100, "seeds": 8, "problem": "boyan", "algorithm": "td", "step_size": 0.1}
    >>> run(sweep).squared_error.dims
    ('seed', 'step')
    """
    folder = None if out is None else Path(out).expanduser()
    options = RunOptions(folder, engine, device, threads, fresh, scheduler, progress=progress)
    result = execute(check_sweep(sweep, options, bounds.for_result))
    assert result is not None
    return result
