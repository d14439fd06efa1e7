"""Engines advance a block of runs by some steps, and know no algorithm.

`xla` runs any step on any device, and is the reference. `fused` compiles the same step into one
vector loop for the host's CPU. Nothing here is public.
"""

from typing import NamedTuple

import jax

from jaxgtd.engines.program import Carry, Engine, Inputs, Program
from jaxgtd.engines.reuse import Recent, signature
from jaxgtd.engines.xla import XlaEngine
from jaxgtd.errors import InputError, suggestion

__all__: list[str] = []

ENGINES = ("auto", "xla", "fused")

_CPU_BLOCK_BYTES = 2**28
_GPU_RUNS = 2**20
# XLA keeps several temporary copies of the state.
_GPU_MEMORY_SHARE = 1 / 16

_engines = Recent(16)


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
    if requested == "fused":
        raise InputError("The fused engine is not built yet. Use the xla engine.")
    return Choice("xla", "the fused engine is not built yet")


def build(name: str, program: Program, inputs: Inputs, carry: Carry, device: jax.Device) -> Engine:
    """Return the engine `name`, compiled for blocks of this shape."""
    key = (name, device, signature((inputs, carry)), program)
    return _engines.get(key, lambda: XlaEngine(program, inputs, carry, device))


def _even_share(total: int, most: int, multiple: int = 1) -> int:
    """Return the size of the fewest equal parts of at most about `most`, so that little is padding."""
    parts = -(-total // max(most, 1))
    size = -(-total // parts)
    return min(total, -(-size // multiple) * multiple) if most >= multiple else size


def block_shape(
    name: str, device: jax.Device, settings: int, streams: int, bytes_per_run: int
) -> tuple[int, int]:
    """Return the (settings, streams) of a block, for a grid of this size."""
    if device.platform == "cpu":
        runs, memory = 512, _CPU_BLOCK_BYTES
    else:
        limit = (device.memory_stats() or {}).get("bytes_limit", 2**33)
        runs, memory = _GPU_RUNS, int(limit * _GPU_MEMORY_SHARE)
    runs = max(1, min(runs, memory // max(bytes_per_run, 1)))
    # Settings share their samples, so a block takes many before it takes more than a few vectors.
    down = _even_share(settings, runs // min(streams, 32, runs))
    return down, _even_share(streams, runs // down, 16)
