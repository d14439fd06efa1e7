"""What `jaxgtd run` prints and writes beside the result."""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxgtd.analysis.summary import summarise, summary_table, write_summary
from jaxgtd.cli.printing import console
from jaxgtd.errors import InputError
from jaxgtd.sweeps.estimate import estimate
from jaxgtd.sweeps.folder import Folder, replacing, writing
from jaxgtd.sweeps.names import NEAREST
from jaxgtd.sweeps.running import Launch, execute
from jaxgtd.values import choice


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


def print_cost(launch: Launch) -> None:
    cost = estimate(launch)
    print(launch.headline(f"{launch.workers} threads"), file=sys.stderr)
    for note in launch.plan.notes:
        print(f"Warning: {note}", file=sys.stderr)
    seconds = cost.seconds
    duration = (
        f"{seconds:.2g} s"
        if seconds < 90
        else f"{seconds / 60:.0f} min"
        if seconds < 5400
        else f"{seconds / 3600:,.1f} h"
    )
    print(f"runs     {cost.runs:,} (blocks: {cost.blocks:,})")
    print(f"updates  {cost.updates:,}")
    print(f"memory   about {cost.memory_bytes / 1e6:,.0f} MB")
    print(f"disk     about {cost.disk_bytes / 1e6:,.1f} MB")
    print(f"time     about {duration}, estimated from a short trial")


def draw(result: xr.Dataset, out: Path, format: str) -> list[Path]:
    from jaxgtd.analysis.figures import draw_result

    with writing(out):
        paths = draw_result(result, out, choice("--format", format, ("png", "pdf", "svg")))
        Folder(out).note_outputs(paths)
    return paths


def _print_shares(launch: Launch, result: xr.Dataset) -> None:
    plan = launch.plan
    for cell in plan.measures.get(NEAREST, ()):
        nearest = (
            result[NEAREST][plan.layout.place(cell)].sel(step=plan.checkpoints(cell)[-1]).values
        )
        shares = [
            np.mean(nearest == index) for index in range(len(plan.exact.limits(cell).solutions))
        ]
        listed = ", ".join(f"{share:.1%}" for share in shares)
        print(
            f"Shares of runs nearest each fixed point: {listed}  {plan.layout.title(cell)}".rstrip()
        )


def run_and_report(
    launch: Launch, out: Path, fresh: bool, scheduler: Any, shard: tuple[int, int] | None
) -> None:
    def report(result: xr.Dataset) -> None:
        rows = summarise(result)
        with replacing(out / "summary.csv") as partial:
            write_summary(rows, partial)
        Folder(out).note_outputs([out / "summary.csv"])
        figures = draw(result, out, "png")
        screen = console()
        screen.print(summary_table(rows, screen.width))
        _print_shares(launch, result)
        names = ", ".join(path.name for path in figures)
        print(f"Wrote result.nc, summary.csv{', ' * bool(names)}{names} in {out}", file=sys.stderr)

    try:
        execute(
            launch, out, fresh=fresh, scheduler=scheduler, shard=shard, progress=True, then=report
        )
    except KeyboardInterrupt:
        print("Stopped. The same command carries on from what is saved.", file=sys.stderr)
        raise
    if shard is not None:
        print("This shard is done. When all are, run without --shard to finish.", file=sys.stderr)
