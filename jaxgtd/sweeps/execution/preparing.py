"""Every check that comes before a sweep runs. Nothing is written here."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from jaxgtd import engines, limits
from jaxgtd.errors import InputError, located
from jaxgtd.sweeps.config.description import SweepLike, describe
from jaxgtd.sweeps.execution.devices import find_devices, on_host, stranded_plugin, thread_count
from jaxgtd.sweeps.execution.trials import gives_the_same_again, kernel_fault
from jaxgtd.sweeps.planning.blocks import Job, Machines, SeedRange, cut_into_blocks, jobs_of
from jaxgtd.sweeps.planning.groups import Group, find_groups
from jaxgtd.sweeps.planning.plan import (
    Note,
    Plan,
    experiment_notes,
    make_plan,
    rounding_notes,
    worded,
)
from jaxgtd.sweeps.planning.recording import choose_recording
from jaxgtd.sweeps.prediction import answers, bounds, predictions
from jaxgtd.sweeps.storage import identity, resuming
from jaxgtd.sweeps.storage.folder import Folder, Record
from jaxgtd.sweeps.storage.pieces import DamagedPiece, Piece
from jaxgtd.sweeps.storage.result import RunVariable, run_variables, skeleton
from jaxgtd.values import choice


@dataclass(frozen=True)
class RunOptions:
    """How a sweep is run. None of it changes what the sweep is."""

    out: Path | None = None
    engine: str = "auto"
    device: str | None = None
    threads: int | None = None
    fresh: bool = False
    scheduler: Any = None
    shard: tuple[int, int] | None = None
    progress: bool = False

    @property
    def folder(self) -> Folder | None:
        return None if self.out is None else Folder(self.out)

    def stored_record(self) -> Record | None:
        """Return the record of the folder that is carried on, if there is one."""
        return None if self.folder is None or self.fresh else self.folder.record()


@dataclass(frozen=True, eq=False)
class CheckedSweep:
    """A sweep whose settings and code have passed their checks, with the machine to run it."""

    plan: Plan
    groups: list[Group]
    notes: list[Note]
    options: RunOptions
    devices: list[Any]
    threads: int


@on_host()
def check_sweep(sweep: SweepLike, options: RunOptions) -> CheckedSweep:
    options = dataclasses.replace(options, engine=choice("engine", options.engine, engines.ENGINES))
    devices, description = find_devices(options.device), describe(sweep)
    threads = thread_count(devices, options.threads)
    if options.folder is not None:
        options.folder.check_ownership([])
    plan = make_plan(description, dense=bool((options.stored_record() or {}).get("dense")))
    notes = experiment_notes(plan)
    groups = find_groups(plan, recording := choose_recording(plan))
    with located(description.origin):
        for group in groups:
            with group.precision():
                group.bytes_per_run(0)  # traces the step and the metrics, which checks them
                notes += [plan.note(group.first, text, ["algorithm"]) for text in group.notes()]
    notes += [*recording.notes, *rounding_notes(plan)]
    if options.device is None and devices[0].platform == "cpu" and (text := stranded_plugin()):
        notes.append(Note(text))
    return CheckedSweep(plan, groups, notes, options, devices, threads)


@dataclass(frozen=True, eq=False)
class Work:
    """The blocks of a checked sweep, given what its folder holds, and all else in its result."""

    plan: Plan  # with the checkpoints that the folder carries on
    groups: list[Group]
    ranges: list[SeedRange]
    stored: Record | None
    notes: list[str]
    theory: dict[str, Any]  # the predictions, the bounds and the mixing
    device: Any

    @cached_property
    def jobs(self) -> list[Job]:
        return [
            job for each in self.ranges for job in jobs_of(each, self.groups[each.group], self.plan)
        ]

    @cached_property
    def variables(self) -> dict[str, RunVariable]:
        return run_variables(self.plan, self.groups)

    @property
    def result_bytes(self) -> int:
        return sum(variable.bytes for variable in self.variables.values())

    def block_bytes(self, job: Job) -> int:
        down, across = job.seed_range.shape
        return down * across * self.groups[job.seed_range.group].bytes_per_run(len(job.checkpoints))

    @property
    def attributes(self) -> dict[str, str]:
        def joined(values: Any) -> str:
            return ", ".join(dict.fromkeys(values))

        platform, kind = self.device.platform, self.device.device_kind
        return {
            "engine": joined(each.engine for each in self.ranges),
            "engine_reason": joined(each.reason for each in self.ranges),
            "block_shape": joined("{} x {}".format(*each.shape) for each in self.ranges),
            "device": platform if kind == platform else f"{platform} ({kind})",
            "notes": "\n".join(self.notes),
        }

    def headline(self, place: str) -> str:
        about, plan = self.attributes, self.plan
        steps = f"up to {plan.steps[-1]:,}" if plan.layout.has_horizons else f"{plan.steps[-1]:,}"
        runs = len(plan.cells) * plan.description.seeds
        machine = f"Device {about['device']}, engine {about['engine']}, {place}"
        return f"{machine}: {runs:,} runs of {steps} steps"

    def frame(self) -> xr.Dataset:
        return skeleton(self.plan, self.variables, self.theory, self.attributes)

    def record(self) -> Record:
        return resuming.describe_extent(self.plan, self.ranges) | {
            "device": self.device.platform,
            "identity": identity.identity(self.plan, self.groups[0].recording),
            "environment": identity.environment(),
            "code": _digests(self.groups, self.ranges),
            "probes": [identity.probe_errors(group) for group in self.groups],
            "dense": self.groups[0].experiment.dense,
            "finished": (self.stored or {}).get("finished"),
        }


def _digests(groups: list[Group], ranges: Sequence[SeedRange]) -> dict[str, str | None]:
    return {
        "{}-{}-{}".format(*each): identity.code_digest(groups[each.group], each.seeds)
        for each in ranges
    }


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
    for each, (key, new) in zip(ranges, _digests(sweep.groups, ranges).items(), strict=True):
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


# Tries a range's GPU kernel where it is to run, and returns what is wrong, if anything.
Trial = Callable[[SeedRange], str | None]


def _guarded(
    sweep: CheckedSweep, each: SeedRange, trial: Trial | None, notes: list[Note]
) -> SeedRange:
    """Return the range, moved to the xla engine if its GPU kernel fails its trial."""
    if each.engine != "fused" or sweep.devices[0].platform == "cpu":
        return each
    if trial is None:
        fault = kernel_fault(sweep.groups[each.group], each.shape, sweep.devices)
    else:
        fault = trial(each)
    if fault is None:
        return each
    if sweep.options.engine == "fused":
        raise InputError(f'The fused engine cannot serve, since {fault}. Use the engine "auto".')
    notes.append(Note(f"{fault}, so the slower xla engine runs instead."))
    return each._replace(engine="xla", reason=fault)


@on_host()
def plan_work(sweep: CheckedSweep, processes: int = 1, trial: Trial | None = None) -> Work:
    """Cut the sweep into blocks for this many processes, carrying on from its folder.

    Without a `trial`, GPU kernels are tried on this machine.
    """
    plan, groups, options, notes = sweep.plan, sweep.groups, sweep.options, list(sweep.notes)
    record, device, recording = options.stored_record(), sweep.devices[0], groups[0].recording
    ranges, done, requested = list[SeedRange](), 0, [options.engine] * len(groups)
    if record is not None and (folder := options.folder) is not None:
        known = identity.identity(plan, recording), len(groups)
        done, ranges, steps = resuming.carried_on(
            plan, *known, record, folder, options.engine, device.platform
        )
        if steps != plan.steps:
            notes.append(Note("the earlier checkpoints are those that the folder already holds."))
        plan, requested = (
            dataclasses.replace(plan, steps=steps),
            [each.engine for each in ranges[: len(groups)]],
        )
        _check_code(sweep, plan, ranges, record, folder)
    with located(plan.description.origin):
        if seeds := range(done, plan.description.seeds):
            more = cut_into_blocks(
                plan, groups, seeds, requested, Machines(sweep.devices, processes)
            )
            ranges += [
                new._replace(reason=ranges[new.group].reason) if done else new for new in more
            ]
        ranges = [_guarded(sweep, each, trial, notes) for each in ranges]
        predicted, cautions = predictions.for_result(plan, "squared_error" in recording.metrics)
        bounded, remarks = bounds.for_result(plan, recording.metrics)
        theory = predicted | bounded | answers.mixing_coordinates(plan)
    return Work(plan, groups, ranges, record, worded([*notes, *cautions, *remarks]), theory, device)


def check_free_bytes(work: Work, options: RunOptions) -> None:
    size = work.result_bytes
    if (folder := options.folder) is None:
        if size > limits.RESULT_BYTES_IN_MEMORY:
            raise InputError(
                f"the result would take {size / 1e9:,.1f} GB, over the limit of "
                f"{limits.RESULT_BYTES_IN_MEMORY / 1e9:.1f} GB in memory. Give `out`, a folder."
            )
        return
    if work.stored is None:
        size += sum(map(work.block_bytes, work.jobs))
    if size > (free := folder.free_bytes(options.fresh)):
        raise InputError(
            f"{folder.path}: the result needs {size / 1e6:,.0f} MB, but {free / 1e6:,.0f} MB is "
            "free. Make room, or keep fewer checkpoints or metrics."
        )
