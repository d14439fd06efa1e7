"""What `jaxgtd run` prints and writes beside the result."""

import re
import sys
from pathlib import Path

import numpy as np
import xarray as xr

from jaxgtd.analysis.cells import at, describe, indices, labels_of
from jaxgtd.analysis.summary import summarise, summary_table, write_summary
from jaxgtd.cli.printing import console
from jaxgtd.errors import InputError
from jaxgtd.metrics.errors import NEAREST
from jaxgtd.papers.theorems import bounds
from jaxgtd.sweeps.driver import check_sweep, execute, plan_work
from jaxgtd.sweeps.execution.estimate import estimate
from jaxgtd.sweeps.execution.work import RunOptions

SUMMARY = "summary.csv"


def read_shard(text: str, fresh: bool) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or not int(match[1]) <= int(match[2]) > 0:
        raise InputError(f'--shard must be I/N with I from 0 to N-1, or from 1 to N, not "{text}".')
    if fresh:
        raise InputError(
            "--fresh with --shard would discard the other shards' work. Use a new folder."
        )
    # Shard N is shard 0, so that an array may count from 0 or from 1.
    return int(match[1]) % int(match[2]), int(match[2])


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.2g} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def print_cost(sweep: Path, options: RunOptions) -> None:
    checked = check_sweep(sweep, options, bounds.bound_variables)
    work = plan_work(checked)
    cost = estimate(checked, work)
    print(work.headline(f"{checked.threads} threads"), file=sys.stderr)
    for note in work.notes:
        print(f"Warning: {note}", file=sys.stderr)
    print(f"runs     {cost.runs:,} (blocks: {cost.blocks:,})")
    print(f"updates  {cost.updates:,}")
    print(f"memory   about {cost.memory_bytes / 1e6:,.0f} MB")
    print(f"disk     about {cost.disk_bytes / 1e6:,.1f} MB")
    print(f"time     about {_duration(cost.seconds)}, estimated from a short trial")


def _print_shares(result: xr.Dataset) -> None:
    if NEAREST.name not in result:
        return
    nearest = result[NEAREST.name].sel(step=result["step"].max())
    for index, labels in zip(indices(nearest), labels_of(nearest), strict=True):
        found = at(nearest, index)
        if np.isfinite(found).any():
            counts = np.bincount(found[np.isfinite(found)].astype(int), minlength=2)
            listed = ", ".join(f"{count / found.size:.1%}" for count in counts)
            print(f"Shares of runs nearest each fixed point: {listed}  {describe(labels)}".rstrip())


def run_and_report(sweep: Path, options: RunOptions) -> None:
    from jaxgtd.analysis.plots.figures import possible_files, save_figures

    folder, checked = options.folder, check_sweep(sweep, options, bounds.bound_variables)
    assert folder is not None
    metrics = checked.groups[0].recording.metrics
    curves = [name for name, metric in metrics.items() if set(metric.dims) <= {"episode"}]
    folder.check_ownership([SUMMARY, *possible_files(curves)])

    def report(result: xr.Dataset) -> None:
        rows = summarise(result)
        with folder.outputs.writing(SUMMARY) as partial:
            write_summary(rows, partial)
        names = ["result.nc", SUMMARY, *(path.name for path in save_figures(result, folder.path))]
        screen = console()
        screen.print(summary_table(rows, screen.width))
        _print_shares(result)
        print(f"Wrote {', '.join(names)} in {folder.path}", file=sys.stderr)

    try:
        execute(checked, then=report)
    except KeyboardInterrupt:
        print("Stopped. The same command carries on from what is saved.", file=sys.stderr)
        raise
    if options.shard is not None:
        print("This shard is done. When all are, run without --shard to finish.", file=sys.stderr)
