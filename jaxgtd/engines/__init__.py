"""Engines advance a block of runs by some steps, and know no algorithm.

`xla` runs any step on any device, and is the reference. `fused` compiles the same step into one
vector loop for the host's CPU. Nothing here is public.
"""

from typing import NamedTuple, cast

import jax

from jaxgtd.engines.fused.graph import Unsupported
from jaxgtd.engines.fused.stages import Stages, lower
from jaxgtd.engines.program import Carry, Engine, Inputs, Program
from jaxgtd.engines.reuse import Recent, signature
from jaxgtd.engines.tracing import one_run, trace
from jaxgtd.engines.xla import XlaEngine
from jaxgtd.errors import InputError, suggestion

__all__: list[str] = []

ENGINES = ("auto", "xla", "fused")

# Past this, compiling takes longer than the gain is worth. A lone run leaves the other lanes idle.
_AUTO_OPERATIONS, _AUTO_OPERATIONS_ALONE = 24_000, 12_000
_VECTOR = 16
# A CPU's grid is cut into this many blocks, for the cores to share, within a range of sizes.
_CPU_BLOCKS = {"xla": (8, 8), "fused": (8, 256)}
# Measuring a block costs about 40 ms whatever its size, so further blocks each get about a second.
_BLOCK_UPDATES = 2**27
_CPU_RUNS = {"xla": (512, 2048), "fused": (128, 2048)}
# The settings of a vector of streams take turns at each step, so all should fit the first cache.
_FUSED_SETTINGS = 16
_CPU_BLOCK_BYTES = 2**28
_GPU_RUNS = 2**20
# XLA keeps several temporary copies of the state.
_GPU_MEMORY_SHARE = 1 / 16

_engines, _lowered = Recent(16), Recent(16)


class Choice(NamedTuple):
    name: str
    reason: str


def choose(
    program: Program, inputs: Inputs, carry: Carry, requested: str, device: jax.Device
) -> Choice:
    """Pick the engine for blocks like this one, without compiling or timing anything."""
    if requested not in ENGINES:
        raise InputError(f'There is no engine "{requested}". {suggestion(requested, ENGINES)}')
    if requested == "xla":
        return Choice("xla", "asked for by name")
    stages = _stages(program, inputs, carry) if device.platform == "cpu" else None
    if not isinstance(stages, Stages):
        cause = f"the step {stages}" if stages else f"the device is a {device.platform.upper()}"
        if requested == "fused":
            raise InputError(f"The fused engine cannot serve, since {cause}. Use the xla engine.")
        return Choice("xla", cause)
    if requested == "fused":
        return Choice("fused", "asked for by name")
    count = f"the step has {stages.operations:,} scalar operations"
    alone = all(len(leaf) == 1 for leaf in jax.tree.leaves((inputs.streams, inputs.settings)))
    if stages.operations > (limit := _AUTO_OPERATIONS_ALONE if alone else _AUTO_OPERATIONS):
        return Choice("xla", f"{count}, over {limit:,}")
    return Choice("fused", count)


def _stages(program: Program, inputs: Inputs, carry: Carry) -> Stages | str:
    """Return the fused engine's graphs, or what keeps it from serving."""
    run = one_run(inputs, carry)

    def attempt() -> Stages | str:
        try:
            return lower(trace(program, run))
        except Unsupported as cause:
            return str(cause)

    return _lowered.get((signature(run), program), attempt)


def build(name: str, program: Program, inputs: Inputs, carry: Carry, device: jax.Device) -> Engine:
    """Return the engine `name`, compiled for blocks of this shape."""

    def compiled() -> Engine:
        if choose(program, inputs, carry, name, device).name == "xla":
            traced = trace(program, one_run(inputs, carry))
            return XlaEngine(traced, inputs, carry, device, for_gpu=device.platform != "cpu")
        from jaxgtd.engines.fused.engine import FusedEngine  # loads llvmlite

        return FusedEngine(cast(Stages, _stages(program, inputs, carry)), inputs)

    return _engines.get((name, device, signature((inputs, carry)), program), compiled)


def _share(total: int, most: int, multiple: int = 1) -> int:
    """Return the size, at most `most`, of equal parts that are few and need little padding."""
    if total <= most:
        return total
    multiple = multiple if most >= multiple else 1
    fewest = -(-total // most)
    sizes = (
        -(-total // (parts * multiple)) * multiple for parts in range(fewest, 2 * fewest + 1)[:64]
    )
    fitting = [size for size in sizes if size <= most] + [most - most % multiple]
    return min(fitting, key=lambda size: -(-total // size) * (size + most / 8))


def _within(number: int, least: int, most: int) -> int:
    return min(max(number, least), most)


def block_shape(
    name: str, device: jax.Device, settings: int, streams: int, steps: int, bytes_per_run: int
) -> tuple[int, int]:
    """Return the (settings, streams) of a block, for a grid of this size."""
    if device.platform == "cpu":
        blocks = _within(settings * streams * steps // _BLOCK_UPDATES, *_CPU_BLOCKS[name])
        runs, memory = _within(settings * streams // blocks, *_CPU_RUNS[name]), _CPU_BLOCK_BYTES
    else:
        limit = (device.memory_stats() or {}).get("bytes_limit", 2**33)
        runs, memory = _GPU_RUNS, int(limit * _GPU_MEMORY_SHARE)
    runs = max(1, min(runs, memory // max(bytes_per_run, 1)))
    # Settings share their samples, so a block takes many before a second vector of streams.
    down = runs // min(streams, _VECTOR, runs)
    if name == "fused" and streams >= _VECTOR:
        down = min(down, _FUSED_SETTINGS)
    down = _share(settings, down, _VECTOR if streams < _VECTOR else 1)
    return down, _share(streams, runs // down, _VECTOR)
