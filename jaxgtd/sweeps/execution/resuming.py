"""Matching a sweep's settings, code, seeds and steps to what a folder already holds."""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgtd.errors import InputError
from jaxgtd.sweeps.execution.trials import gives_the_same_again
from jaxgtd.sweeps.execution.work import CheckedSweep
from jaxgtd.sweeps.planning.blocks import Job, SeedRange, jobs_of
from jaxgtd.sweeps.planning.plan import Plan
from jaxgtd.sweeps.storage import identity
from jaxgtd.sweeps.storage.folder import Folder, Record
from jaxgtd.sweeps.storage.pieces import DamagedPiece, Piece


class Stored(NamedTuple):
    """The part of a sweep that a folder has begun."""

    seeds: int
    ranges: list[SeedRange]
    checkpoints: tuple[int, ...]  # of the whole sweep, as the folder carries it on


def _seed_ranges(record: Record, groups: int) -> list[SeedRange]:
    """Return the stored ranges. Format 1 has no checksum, so they are checked here."""
    ranges = [SeedRange(**each | {"shape": tuple(each["shape"])}) for each in record["tranches"]]
    ends = [0, *(each.stop_seed for each in ranges[::groups])]
    expected = [(group, *pair) for pair in itertools.pairwise(ends) for group in range(groups)]
    if [each[:3] for each in ranges] != expected or ends[-1] != record["seeds"]:
        raise ValueError
    if any(min(each.shape) < 1 or each.engine not in ("xla", "fused") for each in ranges):
        raise ValueError
    return ranges


def _checkpoints(plan: Plan, record: Record, folder: Folder) -> tuple[int, ...]:
    old, steps = tuple(record["checkpoints"]), max(cell.steps for cell in plan.cells)
    if list(old) != sorted(set(old)) or old[-1] > record["steps"]:
        raise ValueError
    if steps < record["steps"]:
        raise folder.refusal(f"steps was {record['steps']:,} and is now {steps:,}, which is fewer")
    unchanged = steps == record["steps"] and plan.rule == record["rule"]
    if plan.layout.has_horizons or (unchanged and not isinstance(plan.rule, int)):
        return plan.steps
    if unchanged:
        return old
    beyond = tuple(step for step in plan.steps if step > old[-1])
    if any(cell.experiment.algorithm.average == "tail" for cell in plan.cells):
        raise folder.refusal("its steps or checkpoints differ, and a tail average depends on both")
    if set(plan.steps) <= {*old, *beyond} and plan.steps[-1] >= old[-1]:
        return plan.steps
    if isinstance(plan.rule, int) and plan.rule == record["rule"]:
        return old + beyond
    raise folder.refusal(f"checkpoints was {record['rule']} and is now {plan.rule}")


def _first_stored(jobs: Iterable[Job], folder: Folder) -> tuple[Job, Piece] | tuple[None, None]:
    for job in jobs:
        with suppress(DamagedPiece):
            if (piece := folder.load(job)) is not None:
                return job, piece
    return None, None


def _check_code(
    sweep: CheckedSweep, plan: Plan, ranges: list[SeedRange], record: Record, folder: Folder
) -> None:
    """Refuse a folder unless today's code computes what it holds."""
    for group, old in zip(sweep.groups, record.get("probes", ()), strict=False):
        errors = identity.probe_errors(group)
        if len(errors) != len(old) or not np.allclose(errors, old, rtol=1e-7, atol=0):
            raise folder.refusal("the exact solution that errors are measured from has changed")
    digests = identity.code_digests(sweep.groups, ranges)
    for each, (key, new) in zip(ranges, digests.items(), strict=True):
        old, group = record.get("code", {}).get(key), sweep.groups[each.group]
        if old is not None and new == old:
            continue
        if old is not None and record["environment"] == identity.environment():
            raise folder.refusal("your code has changed")
        # Another version traces the same code differently, so the stored numbers must vouch for it.
        for _, row in itertools.groupby(jobs_of(each, group, plan), lambda job: job.first_row):
            job, piece = _first_stored(row, folder)
            if job and piece and not gives_the_same_again(group, job, piece, sweep.devices[0]):
                raise folder.refusal(
                    "stored runs came out differently when run again, so the code has changed"
                )


def _stored_part(sweep: CheckedSweep, record: Record, folder: Folder) -> Stored:
    plan, groups, platform = sweep.plan, len(sweep.groups), sweep.devices[0].platform
    seeds, steps = plan.description.seeds, max(cell.steps for cell in plan.cells)
    wanted = identity.identity(plan, sweep.groups[0].recording)
    try:
        if found := identity.difference(record["identity"], wanted):
            if steps != record["steps"] and "step_size" in found:
                found += " (with a horizon_power, steps sets the scale)"
            raise folder.refusal(found)
        if seeds < record["seeds"] or steps < record["steps"]:
            # An extension that never ended, perhaps a slip of the finger, may be given up.
            record = record | (record["finished"] or {})
        if seeds < record["seeds"]:
            raise folder.refusal(
                f"seeds was {record['seeds']:,} and is now {seeds:,}, which is fewer"
            )
        if record["device"] != platform:
            raise folder.refusal(
                f"it ran on the {record['device']}, and this run is on the {platform}"
            )
        if len({each["group"] for each in record["tranches"]}) != groups:
            raise folder.refusal("your code has changed")
        ranges = _seed_ranges(record, groups)
        return Stored(record["seeds"], ranges, _checkpoints(plan, record, folder))
    except InputError:
        raise
    except (KeyError, TypeError, IndexError, ValueError):
        raise folder.damaged() from None


def resumed(sweep: CheckedSweep, record: Record, folder: Folder) -> Stored:
    """Return what the folder holds of this sweep, or refuse it with the difference."""
    stored, engine = _stored_part(sweep, record, folder), sweep.options.engine
    if engine != "auto" and (other := {each.engine for each in stored.ranges} - {engine}):
        raise folder.refusal(f"it ran on the {other.pop()} engine, and this run asks for {engine}")
    _check_code(sweep, replace(sweep.plan, steps=stored.checkpoints), stored.ranges, record, folder)
    return stored
