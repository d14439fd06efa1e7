"""What the driver's stages hand on: a sweep that has passed its checks, and its blocks."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jax
import xarray as xr

from jaxgtd import limits
from jaxgtd.errors import InputError
from jaxgtd.sweeps.planning.blocks import Job, SeedRange, jobs_of
from jaxgtd.sweeps.planning.groups import Group
from jaxgtd.sweeps.planning.plan import Note, Plan
from jaxgtd.sweeps.storage import identity
from jaxgtd.sweeps.storage.folder import Folder, Record
from jaxgtd.sweeps.storage.result import RunVariable, run_variables, skeleton

# Further variables for a result, with any warnings, given its plan and its metrics' names.
Overlays = Callable[[Plan, Collection[str]], tuple[Mapping[str, xr.Variable], list[Note]]]


@dataclass(frozen=True)
class RunOptions:
    """How a sweep is run. None of it changes what the sweep is."""

    out: Path | None = None
    engine: str = "auto"
    device: str | None = None
    threads: int | None = None
    fresh: bool = False
    scheduler: object = None
    shard: tuple[int, int] | None = None
    progress: bool = False

    @property
    def folder(self) -> Folder | None:
        return None if self.out is None else Folder(self.out)


@dataclass(frozen=True, eq=False)
class CheckedSweep:
    """A sweep whose settings and code have passed their checks, with the machine to run it."""

    plan: Plan
    groups: list[Group]
    notes: list[Note]
    options: RunOptions
    devices: list[jax.Device]
    threads: int
    stored: Record | None  # that of the folder that is carried on
    overlays: Overlays | None


@dataclass(frozen=True, eq=False)
class Work:
    """The blocks of a checked sweep, given what its folder holds, and all else in its result."""

    plan: Plan  # with the checkpoints that the folder carries on
    groups: list[Group]
    ranges: list[SeedRange]
    stored: Record | None
    notes: list[str]
    theory: dict[str, object]  # the predictions, the bounds and the mixing
    device: jax.Device

    @cached_property
    def jobs(self) -> list[Job]:
        return [job for x in self.ranges for job in jobs_of(x, self.groups[x.group], self.plan)]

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
        def joined(values: Iterable[str]) -> str:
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
        return {
            "seeds": self.plan.description.seeds,
            "steps": max(cell.steps for cell in self.plan.cells),
            "rule": self.plan.rule,
            "checkpoints": list(self.plan.steps),
            "tranches": [each._asdict() | {"shape": list(each.shape)} for each in self.ranges],
            "device": self.device.platform,
            "identity": identity.identity(self.plan, self.groups[0].recording),
            "environment": identity.environment(),
            "code": identity.code_digests(self.groups, self.ranges),
            "probes": [identity.probe_errors(group) for group in self.groups],
            "dense": self.plan.dense,
            "finished": (self.stored or {}).get("finished"),
        }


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
