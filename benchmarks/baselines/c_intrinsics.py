"""Builds `gtd2_grid.c`, and runs it on a thread for each core."""

import ctypes
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.baselines import Skipped
from benchmarks.baselines.aliases import behaviour_tables
from benchmarks.machine import cores
from benchmarks.timing import Contender
from benchmarks.workloads import ACTIONS, DISCOUNT, POWER, RADIUS, STATES, SUCCESSORS

_LANES = 8


def _compiled(**constants):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "gtd2_grid.so")
        flags = [f"-D{name}={value}" for name, value in constants.items()]
        command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", *flags, "-o", library]
        try:
            source = Path(__file__).with_name("gtd2_grid.c")
            subprocess.run([*command, source], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            raise Skipped("it needs a C compiler and a processor with AVX2") from None
        function = ctypes.CDLL(str(library)).eight_seeds
    function.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_int64, ctypes.c_void_p]
    return function


def prepare(workload):
    mdp, slots = workload.mdp, ACTIONS * SUCCESSORS
    kernel = _compiled(
        FEATURES=workload.features,
        STEP_SIZES=workload.step_sizes,
        SLOTS=slots,
        RADIUS=f"{RADIUS}f",
        DISCOUNT=f"{DISCOUNT}f",
    )
    keep, other = behaviour_tables(mdp)
    own = np.arange(STATES * slots).reshape(STATES, slots)
    by_edge = np.broadcast_arrays(mdp.successors, mdp.rewards[..., None], mdp.ratios[..., None], 0)
    tables = [
        np.stack([keep, own, own[:, :1] + other, 0 * own], -1).astype(np.float32),
        np.stack(by_edge, -1).astype(np.float32),
        mdp.features,
    ]
    generator, tiles = np.random.default_rng(1), workload.seeds // _LANES
    starts = generator.integers(1, 2**32, (tiles, 5, _LANES), np.uint32)
    starts[:, 4] %= STATES

    def run(steps):
        pointers = (ctypes.c_void_p * 3)(*(table.ctypes.data for table in tables))
        alphas = np.outer(np.arange(1, steps + 1) ** -POWER, workload.scales).astype(np.float32)
        sums = np.empty((tiles, workload.step_sizes, 2, workload.features, _LANES), np.float32)

        def tile(start, out):
            kernel(pointers, start.ctypes.data, alphas.ctypes.data, steps, out.ctypes.data)

        with ThreadPoolExecutor(cores()) as pool:
            list(pool.map(tile, starts, sums))
        weights = (
            sums[:, :, 0].transpose(1, 0, 3, 2).reshape(workload.step_sizes, workload.seeds, -1)
        )
        return weights / alphas.sum(0, float)[:, None, None]

    return Contender(run)
