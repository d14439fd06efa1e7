"""Tries a kernel against the CPU target before a sweep relies on it.

The kernel may meet a card, a driver or a version of XLA on which it has never run. The trial is of
a whole block, so it is the sweep's own launch that is tried, and the driver compiles it only once.
The CPU repeats the runs in the block's far corner.
"""

import itertools
from collections.abc import Callable

import jax
import numpy as np

from jaxgtd.engines.fused.cpu.engine import CpuEngine
from jaxgtd.engines.fused.stages import Stages
from jaxgtd.engines.program import FOLD_EVERY, Carry, Engine, Inputs
from jaxgtd.typing import PyTree

# The second launch starts from what the first left, and crosses a fold.
_CUTS = (0, 5, FOLD_EVERY + 8)


def _advanced(engine: Engine, inputs: Inputs, carry: Carry) -> Carry:
    block = engine.load(inputs, carry)
    for span in itertools.pairwise(_CUTS):
        block.advance(*span)
    return block.carry()


def _last(tree: PyTree, *counts: int) -> PyTree:
    """Return the last rows along the leading axes, on the host."""
    rows = tuple(slice(-count, None) for count in counts)
    return jax.device_get(jax.tree.map(lambda leaf: leaf[rows], tree))


def _differing(found: np.ndarray, expected: np.ndarray) -> int:
    """Count the numbers that differ. The targets may differ in denormals, and in a NaN's bits."""
    same = found == expected
    if expected.dtype.kind == "f":
        tiny = np.finfo(expected.dtype).tiny
        same |= np.isnan(found) & np.isnan(expected)
        same |= (np.abs(found) <= tiny) & (np.abs(expected) <= tiny)
    return int(np.sum(~same))


def fault(
    build: Callable[[], Engine],
    stages: Stages,
    inputs: Inputs,
    carry: Carry,
    corner: tuple[int, int],
) -> str | None:
    """Return why the engine cannot be trusted, or None if it gives the CPU's bits.

    `corner` is how many settings and streams are compared.
    """
    settings, streams = corner

    def in_corner(carry: Carry) -> Carry:
        return Carry(_last(carry.shared, streams), _last(carry.own, settings, streams))

    few = Inputs(inputs.tables, _last(inputs.streams, streams), _last(inputs.settings, settings))
    start = in_corner(carry)
    expected = jax.tree.leaves(_advanced(CpuEngine(stages, few, start), few, start))
    try:
        found = jax.tree.leaves(in_corner(_advanced(build(), inputs, carry)))
    except Exception as error:  # LLVM, JAX, XLA and the driver each raise their own
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        return f"the GPU kernel could not be built or launched ({cause[:300]})"
    if wrong := sum(map(_differing, found, expected)):
        total = sum(leaf.size for leaf in expected)
        return f"in a trial the GPU kernel differed from the CPU in {wrong:,} of {total:,} numbers"
    return None
