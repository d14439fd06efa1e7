"""A block's arrays in a GPU's buffers, which are [warp, word, lane] and flat. This is all JAX.

Run r has setting r mod settings and stream r div settings. It is lane r mod 32 of warp r div 32.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxgtd.engines.fused.buffers import part
from jaxgtd.engines.fused.gpu.kernels import WARP
from jaxgtd.engines.fused.graph import WORD, widened
from jaxgtd.engines.fused.views import Memory, end_of

Shape = tuple[int, int]  # settings and streams


def _warps(shape: Shape) -> int:
    return -(-math.prod(shape) // WARP)


def packed(memories: Sequence[Memory], leaves: Sequence[Array], shape: Shape) -> Array:
    """Return the buffer of leaves that broadcast to [setting, stream, ...]."""
    runs, warps, parts, end = math.prod(shape), _warps(shape), [], 0
    for memory, leaf in zip(memories, leaves, strict=True):
        rows = jnp.broadcast_to(leaf, (*shape, *memory.shape)).swapaxes(0, 1)
        rows = jnp.pad(rows.reshape(runs, memory.size), ((0, warps * WARP - runs), (0, 0)))
        rows = rows.reshape(warps, WARP, memory.size).swapaxes(1, 2)
        words = rows.astype(widened(memory.kind)).view(WORD)
        parts.append(jnp.zeros((warps, memory.start - end, WARP), WORD))
        parts.append(words.reshape(warps, memory.stop - memory.start, WARP))
        end = memory.stop
    if not end:
        return jnp.zeros(1, WORD)  # an empty buffer would have no address
    parts.append(jnp.zeros((warps, end_of(memories) - end, WARP), WORD))
    return jnp.concatenate(parts, axis=1).ravel()


def unpacked(memories: Sequence[Memory], buffer: Array, shape: Shape) -> list[Array]:
    """Return a buffer's leaves, each [setting, stream, ...]."""
    runs, warps, words = math.prod(shape), _warps(shape), end_of(memories)
    buffer = buffer[: warps * words * WARP].reshape(warps, words, WARP)

    def leaf(memory: Memory) -> Array:
        rows = part(buffer, memory).swapaxes(1, 2).reshape(warps * WARP, memory.size)[:runs]
        return rows.reshape(*shape[::-1], *memory.shape).swapaxes(0, 1).astype(memory.kind)

    return list(map(leaf, memories))
