"""Lays a block's arrays out in lanes, and calls the compiled loop on them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxgtd.engines.fused.graph import BOOL, SETTING, STREAM, WORD
from jaxgtd.engines.fused.host import Compiled, Target, host
from jaxgtd.engines.fused.loops import BUFFERS, Layout, module
from jaxgtd.engines.fused.ordering import PIECE
from jaxgtd.engines.fused.stages import LINE_WORDS, Stages
from jaxgtd.engines.fused.views import Memory
from jaxgtd.engines.program import FOLD_EVERY, Carry, Inputs, PyTree
from jaxgtd.engines.reuse import LastUsed

Words = NDArray[np.uint32]

# A loop over this many vectors hides their latency, and keeps their state in the first cache.
_TURNS = 8

_tables = LastUsed()


def _buffer(*shape: int) -> Words:
    """Return zeros that start on a cache line. The last piece of a row may run past the end."""
    size = math.prod(shape)
    spare = np.zeros(size + LINE_WORDS + PIECE, WORD)
    skip = -spare.ctypes.data // WORD.itemsize % LINE_WORDS
    return spare[skip : skip + size].reshape(shape)


def _part(buffer: Words, memory: Memory) -> NDArray[Any]:
    """Return the memory's span of the last axis, in its own type."""
    words = buffer[..., memory.start : memory.start + memory.size]
    return words if memory.kind == BOOL else words.view(memory.kind)


def _layout(settings: int, streams: int, lanes: int) -> Layout:
    """Put the axis in the lanes that needs fewer vectors, or streams if they are about equal."""
    by_stream, by_setting = (Layout(settings, streams, lanes, axis) for axis in (STREAM, SETTING))
    vectors = [layout.setting_tiles * layout.stream_tiles for layout in (by_stream, by_setting)]
    layout = by_setting if 4 * vectors[1] < 3 * vectors[0] else by_stream
    groups = range(1, max(1, _TURNS // layout.setting_tiles) + 1)
    return layout._replace(group=max(n for n in groups if layout.stream_tiles % n == 0))


def _dealt(count: int, tiles: int, width: int, lanes: int) -> NDArray[np.intp]:
    """Return the index that each lane of each tile holds. Spare lanes repeat the last."""
    indices = np.minimum(np.arange(tiles * width), count - 1).reshape(tiles, width)
    return np.broadcast_to(indices, (tiles, lanes))


class FusedEngine:
    """A program compiled for one block shape."""

    def __init__(self, stages: Stages, inputs: Inputs, target: Target | None = None) -> None:
        target = target or host()
        settings, streams = (
            len(jax.tree.leaves(part)[0]) for part in (inputs.settings, inputs.streams)
        )
        self.stages, self.layout = stages, _layout(settings, streams, target.lanes)
        text, self._scratch = module(stages, self.layout, target.architecture)
        self.compiled = Compiled(text, target)
        self._constants = self._joined(
            "constants", [m.values for m in stages.memories["constants"]]
        )

    def _joined(self, space: str, leaves: Sequence[Any]) -> Words:
        buffer = _buffer(self.stages.words(space))
        for memory, leaf in zip(self.stages.memories[space], leaves, strict=True):
            _part(buffer, memory)[:] = np.ravel(leaf)
        return buffer

    def _in_lanes(self, space: str, tree: PyTree, *indices: NDArray[np.intp]) -> Words:
        """Return [tiles..., element, lane], where `indices` name the run in each lane."""
        *tiles, lanes = np.broadcast_shapes(*(index.shape for index in indices))
        buffer = _buffer(*tiles, self.stages.words(space), lanes)
        for memory, leaf in zip(self.stages.memories[space], jax.tree.leaves(tree), strict=True):
            rows = np.reshape(leaf, (*leaf.shape[: len(indices)], memory.size))
            _part(buffer.swapaxes(-1, -2), memory)[:] = rows[indices]
        return buffer

    def load(self, inputs: Inputs, carry: Carry) -> "FusedBlock":
        layout, tables = self.layout, jax.tree.leaves(inputs.tables)
        stream = _dealt(layout.streams, layout.stream_tiles, layout.stream_width, layout.lanes)
        setting = _dealt(layout.settings, layout.setting_tiles, layout.setting_width, layout.lanes)
        row = np.minimum(np.arange(layout.setting_row), layout.settings - 1)
        buffers = {
            "tables": _tables.get(tables, lambda: self._joined("tables", tables)),
            "constants": self._constants,
            "streams": self._in_lanes("streams", inputs.streams, stream),
            "settings": self._in_lanes("settings", inputs.settings, row),
            "scheduled": _buffer(FOLD_EVERY, self.stages.words("scheduled"), layout.setting_row),
            "shared": self._in_lanes("shared", carry.shared, stream),
            "own": self._in_lanes("own", carry.own, setting[None], stream[:, None]),
            **{space: _buffer(words) for space, words in self._scratch.items()},
        }
        return FusedBlock(self, buffers, jax.tree.structure(carry))


class FusedBlock:
    """Runs in flight, a run in each lane."""

    def __init__(self, engine: FusedEngine, buffers: dict[str, Words], structure: Any) -> None:
        self._engine, self._buffers = engine, buffers
        self._structures = dict(zip(Carry._fields, structure.children(), strict=True))
        self._pointers = [buffers[space].ctypes.data for space in BUFFERS]

    def advance(self, start: int, stop: int) -> None:
        if start < stop:
            self._engine.compiled.advance(*self._pointers, int(start), int(stop))

    def _taken(self, space: str, axes: Sequence[int], runs: Sequence[int]) -> PyTree:
        """Return a space's leaves. `axes` puts each axis of lanes just after its axis of tiles."""
        layout = self._engine.layout
        buffer = self._buffers[space]
        padded = [
            layout.setting_tiles * layout.setting_width,
            layout.stream_tiles * layout.stream_width,
        ]
        if space == "shared":  # lanes that hold settings all have the same copy
            buffer, padded = buffer[..., : layout.stream_width], padded[1:]

        def leaf(memory: Memory) -> NDArray[Any]:
            array = _part(buffer.transpose(axes), memory).astype(memory.kind, order="C")
            return array.reshape(*padded, *memory.shape)[tuple(map(slice, runs))]

        return self._structures[space].unflatten(map(leaf, self._engine.stages.memories[space]))

    def carry(self) -> Carry:
        return Carry(self._taken("shared", (0, 2, 1), [self._engine.layout.streams]), self.own())

    def own(self) -> PyTree:
        layout = self._engine.layout
        axes = (1, 0, 3, 2) if layout.in_lanes == STREAM else (1, 3, 0, 2)
        return self._taken("own", axes, [layout.settings, layout.streams])
