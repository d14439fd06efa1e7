"""Keeps a block's buffers on the device, and launches the kernels on them."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from jaxgtd.engines.fused.buffers import joined
from jaxgtd.engines.fused.gpu import launch, layout
from jaxgtd.engines.fused.gpu.kernels import PARAMETERS, module
from jaxgtd.engines.fused.graph import WORD
from jaxgtd.engines.fused.stages import Stages
from jaxgtd.engines.program import Carry, Inputs
from jaxgtd.engines.reuse import Recent, table_copies
from jaxgtd.typing import PyTree

# One launch makes at most this many steps, and tabulates at most this many words of step sizes.
_LAUNCH_STEPS, _SCHEDULE_WORDS = 4096, 2**22

Buffers = dict[str, Array]

_kernels = Recent(16)


def kernels_of(stages: Stages) -> dict[str, launch.Kernel]:
    return _kernels.get(
        stages, lambda: {name: launch.Kernel(name, module(stages, name)) for name in PARAMETERS}
    )


class GpuEngine:
    """A program compiled for one block shape and device."""

    def __init__(self, stages: Stages, inputs: Inputs, carry: Carry, device: jax.Device) -> None:
        self.stages, self.device, self._kernels = stages, device, kernels_of(stages)
        self._shape, self._structure = inputs.shape, jax.tree.structure(carry)
        self.settings, streams = inputs.shape
        self.runs = self.settings * streams
        self._row_words = self.settings * max(stages.words("scheduled"), 1)
        self.launch_steps = max(1, min(_LAUNCH_STEPS, _SCHEDULE_WORDS // self._row_words))
        self.advance = jax.jit(self._advance, donate_argnums=2)
        self.packed, self.copied = jax.jit(self._packed), jax.jit(self.unpacked)

    def _advance(self, span: Array, fixed: Buffers, state: Carry) -> Carry:
        buffers = {**fixed, "span": span, "old_shared": state.shared, "old_own": state.own}
        [buffers["scheduled"]] = self._kernels["schedule"].launch(
            self.launch_steps * self.settings,
            [buffers[name] for name in PARAMETERS["schedule"][0]],
            [jax.ShapeDtypeStruct((self.launch_steps * self._row_words,), WORD)],
            in_place={},
        )
        names = PARAMETERS["advance"][0]
        shared, own = self._kernels["advance"].launch(
            self.runs,
            [buffers[name] for name in names],
            [jax.ShapeDtypeStruct(buffer.shape, WORD) for buffer in state],
            in_place={names.index("old_shared"): 0, names.index("old_own"): 1},
        )
        return Carry(shared, own)

    def _packed(self, streams: PyTree, settings: PyTree, carry: Carry) -> Buffers:
        leaves = {
            "streams": jax.tree.leaves(streams),
            "settings": [leaf[:, None] for leaf in jax.tree.leaves(settings)],
            "shared": jax.tree.leaves(carry.shared),
            "own": jax.tree.leaves(carry.own),
        }
        memories = self.stages.memories
        return {name: layout.packed(memories[name], leaves[name], self._shape) for name in leaves}

    def unpacked(self, buffers: Carry) -> Carry:
        shared = layout.unpacked(self.stages.memories["shared"], buffers.shared, self._shape)
        own = layout.unpacked(self.stages.memories["own"], buffers.own, self._shape)
        return jax.tree.unflatten(self._structure, [leaf[0] for leaf in shared] + own)

    def _common(self, space: str, leaves: Sequence[np.ndarray | None]) -> Array:
        """Return the buffer of arrays that all runs read. An empty one would have no address."""
        words = joined(self.stages.memories[space], leaves).ravel()
        return jax.device_put(words if words.size else np.zeros(1, WORD), self.device)

    def load(self, inputs: Inputs, carry: Carry) -> "GpuBlock":
        fixed = self.packed(*jax.device_put((inputs.streams, inputs.settings, carry), self.device))
        state = Carry(fixed.pop("shared"), fixed.pop("own"))
        tables = jax.tree.leaves(inputs.tables)
        fixed["tables"] = table_copies(("fused", self.device)).get(
            tables, lambda: self._common("tables", tables)
        )
        constants = [memory.values for memory in self.stages.memories["constants"]]
        fixed["constants"] = self._common("constants", constants)
        return GpuBlock(self, fixed, state)


class GpuBlock:
    """Runs in flight, in the device's memory."""

    granule = 1

    def __init__(self, engine: GpuEngine, fixed: Buffers, state: Carry) -> None:
        self._engine, self._fixed, self.buffers = engine, fixed, state

    def advance(self, start: int, stop: int) -> None:
        engine = self._engine
        # The launches queue up on the device, so it does not wait for Python between them.
        for first in range(start, stop, engine.launch_steps):
            span = first, min(first + engine.launch_steps, stop), engine.settings, engine.runs
            self.buffers = engine.advance(np.array(span, WORD), self._fixed, self.buffers)
        self.buffers.own.block_until_ready()

    def carry(self) -> Carry:
        return self._engine.copied(self.buffers)
