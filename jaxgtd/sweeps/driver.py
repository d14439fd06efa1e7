"""The path of a sweep, top to bottom: check it, cut it into blocks, run them, and give the result.

Nothing is written until `execute` has claimed the folder.
"""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import xarray as xr

from jaxgtd import engines
from jaxgtd.errors import SweepWarning, located
from jaxgtd.sweeps.config.description import SweepLike, describe
from jaxgtd.sweeps.exact import predictions, solutions
from jaxgtd.sweeps.execution.cluster import Cluster, connected
from jaxgtd.sweeps.execution.devices import (
    cores,
    find_devices,
    on_host,
    stranded_plugin,
    thread_count,
)
from jaxgtd.sweeps.execution.resuming import resumed
from jaxgtd.sweeps.execution.stores import InMemory, OnDisk, Progress
from jaxgtd.sweeps.execution.work import CheckedSweep, Overlays, RunOptions, Work, check_free_bytes
from jaxgtd.sweeps.execution.workers import LocalWorkers
from jaxgtd.sweeps.planning.blocks import Machines, SeedRange, choose_seed_ranges
from jaxgtd.sweeps.planning.groups import find_groups
from jaxgtd.sweeps.planning.plan import (
    Note,
    Plan,
    experiment_notes,
    make_plan,
    rounding_notes,
    worded,
)
from jaxgtd.sweeps.planning.recording import choose_recording
from jaxgtd.sweeps.storage.result_file import close_readers
from jaxgtd.values import choice

Workers = LocalWorkers | Cluster


@on_host()
def check_sweep(
    sweep: SweepLike, options: RunOptions, overlays: Overlays | None = None
) -> CheckedSweep:
    """Build and solve every cell, and trace its code. This finds the bad input in the sweep."""
    options = replace(options, engine=choice("engine", options.engine, engines.ENGINES))
    devices, description = find_devices(options.device), describe(sweep)
    threads, stored = thread_count(devices, options.threads), None
    if (folder := options.folder) is not None:
        folder.check_ownership([])
        stored = None if options.fresh else folder.record()
    plan = make_plan(description, dense=bool(stored and stored.get("dense")))
    notes = experiment_notes(plan)
    groups = find_groups(plan, recording := choose_recording(plan))
    with located(description.origin):
        for group in groups:
            with group.precision():
                group.bytes_per_run(0)  # traces the step and the metrics, which checks them
                notes += [plan.note(group.first, x, ["algorithm"]) for x in group.grid.notes()]
    notes += [*recording.notes, *rounding_notes(plan)]
    if options.device is None and devices[0].platform == "cpu" and (text := stranded_plugin()):
        notes.append(Note(text))
    return CheckedSweep(plan, groups, notes, options, devices, threads, stored, overlays)


@on_host()
def plan_work(sweep: CheckedSweep, workers: Workers | None = None) -> Work:
    """Cut the sweep into blocks, carrying on from its folder, and find what theory says of it."""
    plan, groups, options, notes = sweep.plan, sweep.groups, sweep.options, list(sweep.notes)
    workers, metrics = workers or LocalWorkers(sweep), groups[0].recording.metrics
    ranges, done, requested = list[SeedRange](), 0, [options.engine] * len(groups)
    if sweep.stored is not None and options.folder is not None:
        done, ranges, steps = resumed(sweep, sweep.stored, options.folder)
        if steps != plan.steps:
            notes.append(Note("the earlier checkpoints are those that the folder already holds."))
        plan = replace(plan, steps=steps)
        requested = [each.engine for each in ranges[: len(groups)]]
    with located(plan.description.origin):
        if seeds := range(done, plan.description.seeds):
            machines = Machines(sweep.devices, workers.processes)
            for new in choose_seed_ranges(plan, groups, seeds, requested, machines):
                ranges.append(new._replace(reason=ranges[new.group].reason) if done else new)
        if sweep.devices[0].platform != "cpu":
            ranges = [_guarded(each, workers, options.engine, notes) for each in ranges]
        predicted, cautions = predictions.prediction_variables(
            plan, "squared_error" in metrics, cores()
        )
        overlaid, remarks = sweep.overlays(plan, metrics) if sweep.overlays else ({}, [])
        theory = {**predicted, **overlaid, **solutions.mixing_coordinates(plan)}
    lines = worded([*notes, *cautions, *remarks])
    return Work(plan, groups, ranges, sweep.stored, lines, theory, sweep.devices[0])


def _guarded(each: SeedRange, workers: Workers, requested: str, notes: list[Note]) -> SeedRange:
    """Return the range, moved to the xla engine if its GPU kernel fails its trial."""
    if each.engine != "fused" or (fault := workers.try_kernel(each)) is None:
        return each
    notes.append(Note(engines.without_kernel(fault, requested)))
    return each._replace(engine="xla", reason=fault)


@on_host()
def execute(
    sweep: CheckedSweep, then: Callable[[xr.Dataset], None] = lambda _: None
) -> xr.Dataset | None:
    """Run a checked sweep. A shard runs every N-th block, and returns no result.

    `then` is called on the result while its folder is still held.
    """
    options, folder = sweep.options, sweep.options.folder
    with ExitStack() as held:
        workers: Workers = LocalWorkers(sweep)
        if options.scheduler is not None:
            workers = Cluster(held.enter_context(connected(options.scheduler)), sweep)
        work = plan_work(sweep, workers)
        check_free_bytes(work, options)

        if folder is not None:
            record = work.record()
            record_lock = held.enter_context(folder.claimed(options.shard))
            if sys.platform == "win32":  # where an open file cannot be replaced
                close_readers(folder.path)
            with record_lock:
                if options.fresh:
                    folder.clear()
                elif (stored := folder.record()) != sweep.stored:  # another shard has begun it
                    work = plan_work(replace(sweep, stored=stored), workers)
                    record = work.record()
                folder.write_record(record)

        shard, shards = options.shard or (0, 1)
        jobs = work.jobs[shard::shards]
        progress = Progress(jobs, options.progress)
        store = OnDisk(folder, record, work, progress) if folder else InMemory(work, progress)
        progress.console.print(work.headline(workers.description))
        for note in work.notes:
            warnings.warn(note, SweepWarning, stacklevel=4)
        with progress.running():
            workers.run(jobs, store)
        if options.shard is not None:
            return None

        result = store.result()
        _warn_of_divergence(result, work.plan, store.culprits)
        then(result)
        return result


def _warn_of_divergence(result: xr.Dataset, plan: Plan, culprits: set[str]) -> None:
    lost = np.count_nonzero(result["diverged_at"].values, axis=-1)
    if lost.any():
        text = f"{np.sum(lost):,} of {result['diverged_at'].size:,} runs diverged"
        if named := sorted(filter(None, culprits)):
            text += f", since {' or '.join(named)} stopped being finite"
        text += ". diverged_at says when, and their metrics have no value from then on."
        cells = (cell for cell in plan.cells if lost[plan.layout.place(cell)])
        [note] = worded(plan.note(cell, text) for cell in cells)
        warnings.warn(note, SweepWarning, stacklevel=5)
