"""Short runs that vouch for something before a sweep relies on it: a GPU kernel, or stored work."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from jaxgtd import engines
from jaxgtd.sweeps.execution.advancing import advance
from jaxgtd.sweeps.execution.devices import on_host
from jaxgtd.sweeps.planning.blocks import Job
from jaxgtd.sweeps.planning.grids import Members
from jaxgtd.sweeps.planning.groups import Group
from jaxgtd.sweeps.storage.pieces import Piece

# A GPU kernel is compared on more than one CUDA block of threads, if the runs' state is small.
_TRIAL_RUNS, _TRIAL_BYTES = 69, 2**27
_RERUN_STREAMS = 16


def trial_shape(group: Group) -> tuple[int, int]:
    """Return how many settings and streams a trial compares."""
    runs = max(1, min(_TRIAL_RUNS, _TRIAL_BYTES // group.bytes_per_run(0)))
    settings = min(len(group.grid.cells), 3, runs)
    return settings, runs // settings


def trial_members(group: Group, shape: tuple[int, int]) -> Members:
    """Return a block that repeats a few runs, spread over the group's settings and problems."""
    settings, count = trial_shape(group)
    rows = np.linspace(0, len(group.grid.cells) - 1, settings).astype(int)
    streams = np.arange(shape[1]) % count
    seeds = streams % len(group.first.instances) if group.first.varies_by_seed else streams
    return Members(np.resize(rows, shape[0]), streams * len(group.grid.cells[0]) // count, seeds)


def kernel_fault(group: Group, shape: tuple[int, int], devices: Sequence[jax.Device]) -> str | None:
    """Try a group's fused kernel on each kind of GPU, and return what is wrong, if anything."""
    first_of_each_kind = {device.device_kind: device for device in reversed(devices)}
    with on_host(), group.precision():
        example, corner = group.example(shape), trial_shape(group)
        for device in first_of_each_kind.values():
            start = functools.partial(group.start, trial_members(group, shape), device)
            if fault := engines.kernel_fault(group.program, example, start, corner, device):
                return fault
    return None


def _agreeing(found: np.ndarray, stored: np.ndarray, tolerance: float) -> np.ndarray:
    """Return [setting, stream]: whether a run's numbers agree, beside the largest such."""
    stored = stored[:, : found.shape[1]]
    if stored.shape != found.shape:
        return np.zeros(found.shape[:2], bool)
    sizes = np.abs(stored.astype(float))
    within_setting = tuple(range(1, sizes.ndim))
    scale = sizes.max(within_setting, where=np.isfinite(sizes), initial=0, keepdims=True)
    close = np.isclose(found, stored, rtol=0, atol=tolerance * scale, equal_nan=True)
    close |= ~np.isfinite(found) & ~np.isfinite(stored)  # both have diverged
    return close.reshape(*found.shape[:2], -1).all(axis=2)


def gives_the_same_again(group: Group, job: Job, piece: Piece, device: jax.Device) -> bool:
    """Run some stored seeds again, and say whether today's code gives the stored numbers.

    The user's code is followed to the piece's end, in every run. jaxgtd's own steps are the same in
    every version, so there one checkpoint shows whether the metrics are, and a run may have forked.
    """
    users = group.is_foreign or group.recording.needs("state")
    steps = tuple(sorted({*piece.readings, piece.step}))
    if not users:
        steps = tuple(step for step in piece.readings if step > 0)[:1]
    if not steps:
        return True
    # The fused engine's bits do not depend on the block's shape, so a few streams will do.
    across = _RERUN_STREAMS if job.seed_range.engine == "fused" else job.seed_range.shape[1]
    shape = job.seed_range.shape[0], min(job.seed_range.shape[1], across)
    extent = job.extent[0], min(job.extent[1], across)
    seed_range = job.seed_range._replace(shape=shape)
    smaller = job._replace(seed_range=seed_range, extent=extent, checkpoints=steps)
    again = advance(group, smaller, None, device, lambda _: False)
    pairs = [
        (again.readings[s].get(name), old)
        for s in steps
        for name, old in piece.readings.get(s, {}).items()
    ]
    if users:
        if len(again.carry) != len(piece.carry):
            return False
        structure = jax.tree.structure(group.one_run)
        carries = (jax.tree.unflatten(structure, each.carry) for each in (again, piece))
        states = (jax.tree.leaves(carry.own.learner) for carry in carries)
        pairs += zip(*states, strict=True)
    tolerance = 1e-6 if users and job.seed_range.engine == "fused" else 1e-4
    agree = np.all([_agreeing(new, old, tolerance) for new, old in pairs], axis=0)  # type: ignore[arg-type]
    return bool(agree.all() if users else agree.mean() >= 0.5)
