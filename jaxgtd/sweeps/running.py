"""`run`: from a sweep's description to its result."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxgtd.errors import InputError, SweepWarning
from jaxgtd.sweeps.config.description import SweepLike
from jaxgtd.sweeps.execution import cluster
from jaxgtd.sweeps.execution.devices import DevicePool, on_host
from jaxgtd.sweeps.execution.preparing import (
    CheckedSweep,
    RunOptions,
    Work,
    check_free_bytes,
    check_sweep,
    plan_work,
)
from jaxgtd.sweeps.execution.stores import InMemory, OnDisk, Progress
from jaxgtd.sweeps.execution.workers import run_locally
from jaxgtd.sweeps.planning.plan import Plan, worded
from jaxgtd.sweeps.storage.folder import RESULT, Folder, Record
from jaxgtd.sweeps.storage.pieces import DamagedPiece
from jaxgtd.sweeps.storage.result import place
from jaxgtd.sweeps.storage.result_file import open_result, write_result
from jaxgtd.sweeps.storage.resuming import extent_of


def run(
    sweep: SweepLike,
    out: str | os.PathLike[str] | None = None,
    *,
    engine: str = "auto",
    device: str | None = None,
    threads: int | None = None,
    fresh: bool = False,
    scheduler: Any = None,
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
    result = execute(check_sweep(sweep, options))
    assert result is not None
    return result


@on_host()
def execute(
    sweep: CheckedSweep, then: Callable[[xr.Dataset], None] = lambda _: None
) -> xr.Dataset | None:
    """Run a checked sweep. A shard runs every N-th block, and returns no result.

    `then` is called on a saved result while the folder is still held.
    """
    options, folder = sweep.options, sweep.options.folder
    shard, processes = options.shard or (0, 1)
    with ExitStack() as held:
        remote = trial = None
        if options.scheduler is not None:
            client = held.enter_context(cluster.connected(options.scheduler))
            remote = cluster.remote_sweep(
                client, sweep.plan, sweep.groups, sweep.devices[0].platform
            )
            cluster.check_workers(client, remote)
            trial = functools.partial(cluster.try_kernel, client, remote)
        work = plan_work(sweep, processes * (len(remote.ranks) if remote else 1), trial)
        check_free_bytes(work, options)
        if folder is not None:
            record = work.record()
            with held.enter_context(folder.claimed(options.shard)):
                if options.fresh:
                    folder.clear()
                elif folder.record() != work.stored:  # another shard has begun the folder meanwhile
                    work = plan_work(sweep, processes, trial)
                    record = work.record()
                folder.write_record(record)
        jobs = work.jobs[shard::processes]
        progress = Progress(jobs, options.progress)
        store = (
            OnDisk(folder, work.groups, progress)
            if folder
            else InMemory(work.plan, work.groups, work.variables, progress)
        )
        progress.console.print(work.headline("on a Dask cluster" if remote else _threads(sweep)))
        for note in work.notes:
            warnings.warn(note, SweepWarning, stacklevel=4)
        with progress.running():
            if remote:
                cluster.run_on_cluster(client, remote, jobs, store)
            else:
                run_locally(
                    work.groups, jobs, store, DevicePool(sweep.devices, shard), sweep.threads
                )
        if isinstance(store, InMemory):
            variables = {
                k: (tuple(v.sizes), store.arrays[k], v.attributes)
                for k, v in work.variables.items()
            }
            return _with_warning(work.frame().assign(variables), work.plan, store.culprits)
        if options.shard is not None or folder is None:
            return None
        culprits = _finish(work, folder, record)
        then(result := _with_warning(open_result(folder.path), work.plan, culprits))
        return result


def _with_warning(result: xr.Dataset, plan: Plan, culprits: set[str]) -> xr.Dataset:
    """Warn of the runs that diverged, and return the result."""
    lost = np.count_nonzero(result["diverged_at"].values, axis=-1)
    if lost.any():
        text = f"{np.sum(lost):,} of {result['diverged_at'].size:,} runs diverged"
        if named := sorted(filter(None, culprits)):
            text += f", since {' or '.join(named)} stopped being finite"
        text += ". diverged_at says when, and their metrics have no value from then on."
        cells = (cell for cell in plan.cells if lost[plan.layout.place(cell)])
        [note] = worded(plan.note(cell, text) for cell in cells)
        warnings.warn(note, SweepWarning, stacklevel=5)
    return result


def _threads(sweep: CheckedSweep) -> str:
    text = "1 thread" if sweep.threads == 1 else f"{sweep.threads} threads"
    return text if len(sweep.devices) == 1 else f"{text} on {len(sweep.devices)} devices"


def _finish(work: Work, folder: Folder, record: Record) -> set[str]:
    """Write the result from the pieces, and return their culprits."""
    culprits = set()

    def fillers() -> Iterator[Callable[..., None]]:
        for job in work.jobs:
            try:
                piece = folder.load(job, with_state=False)
            except DamagedPiece:
                piece = None
            if piece is None:
                raise InputError(
                    f"{folder.path}: a piece was lost during the run. Run the same command again."
                )
            culprits.add(piece.culprit)
            yield functools.partial(
                place, plan=work.plan, group=work.groups[job.seed_range.group], job=job, piece=piece
            )

    outputs = folder.outputs
    with outputs.writing(RESULT) as partial:
        write_result(partial, work.frame(), work.variables, fillers())
    if record["finished"] != extent_of(record):
        outputs.remove_all(but=[RESULT])  # the summary and figures were of the old result
    folder.write_record(record | {"finished": extent_of(record)})
    return culprits
