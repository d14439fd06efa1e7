"""Arrays in buffers of 32-bit words, as both targets lay them out."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxgtd.engines.fused.graph import BOOL, WORD, words_in
from jaxgtd.engines.fused.ordering import PIECE
from jaxgtd.engines.fused.views import LINE_WORDS, Memory, end_of
from jaxgtd.engines.program import PyTree

Words = NDArray[np.uint32]


def zeros(*shape: int) -> Words:
    """Return zeros that start on a cache line. The last piece of a row may run past the end."""
    size = math.prod(shape)
    spare = np.zeros(size + LINE_WORDS + 2 * PIECE, WORD)
    skip = -spare.ctypes.data // WORD.itemsize % LINE_WORDS
    return spare[skip : skip + size].reshape(shape)


def part(buffer: Any, memory: Memory) -> Any:
    """Return a view [tiles..., element, lane] of one array, in a buffer [tiles..., word, lane].

    The buffer may be NumPy's or JAX's. Truth values stay as words.
    """
    *tiles, _, lanes = buffer.shape
    words = buffer[..., memory.start : memory.stop, :]
    rows = words.reshape(*tiles, memory.size, lanes * words_in(memory.kind))
    return rows if memory.kind == BOOL else rows.view(memory.kind)


def joined(memories: Sequence[Memory], leaves: Sequence[Any]) -> Words:
    """Return [word, 1]: arrays that all runs share, end to end."""
    buffer = zeros(end_of(memories), 1)
    for memory, leaf in zip(memories, leaves, strict=True):
        part(buffer, memory)[:, 0] = np.ravel(leaf)
    return buffer


def in_lanes(memories: Sequence[Memory], tree: PyTree, *indices: NDArray[np.intp]) -> Words:
    """Return [tiles..., word, lane], where `indices` name the row of `tree` in each lane."""
    *tiles, lanes = np.broadcast_shapes(*(index.shape for index in indices))
    buffer = zeros(*tiles, end_of(memories), lanes)
    for memory, leaf in zip(memories, jax.tree.leaves(tree), strict=True):
        rows = np.reshape(leaf, (*leaf.shape[: len(indices)], memory.size))
        part(buffer, memory).swapaxes(-1, -2)[:] = rows[indices]
    return buffer
