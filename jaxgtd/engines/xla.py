"""The reference engine: a batched step in a loop, compiled by XLA for any device.

The loop goes by *chunks* of steps that start at fixed multiples of the absolute step. A chunk's
random words and step sizes are made at once, which takes most of the small kernels out of a step.
A span's ends are run-time arguments, and every step runs the same code wherever the span is cut.

On a CPU, a branch that no run takes is skipped. A GPU would have to ask the host about each branch,
and about each turn of a loop of unknown length. So there, branches become selects, and a chunk is a
fixed, unrolled loop in which the steps outside the span are masked.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgtd.engines.batching import Spread, batched
from jaxgtd.engines.program import FOLD_EVERY, Carry, Inputs, PyTree
from jaxgtd.engines.reuse import LastUsed
from jaxgtd.engines.tracing import Stage, Traced

_CHUNK = 32  # divides FOLD_EVERY
_GPU_UNROLL = 4
# Masking a step rewrites all of its state, which would swamp a step that writes one row of a pool.
_MASKED_NUMBERS = 4096
_CPU_OPTIONS: dict[str, str | bool] = {
    # XLA would hand each small sum to the YNNPACK library, whose calls cost more than the sums.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # Each core already has a block of its own, so splitting a kernel among them only adds waiting.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}

Parts = dict[str, list[Spread]]

_uploads = LastUsed()


def _advance(
    traced: Traced, for_gpu: bool, tables: list[Array], fixed: Parts, state: Parts, span: Array
) -> Parts:
    (start, stop), given = span, {"tables": list(map(Spread.common, tables)), **fixed}
    numbers = sum(math.prod(leaf.shape) for part in state.values() for leaf in part)

    def run(stage: Stage, parts: Parts, branching: bool = not for_gpu) -> list[Spread]:
        args = [leaf for name in stage.reads for leaf in (given | parts)[name]]
        return batched(stage.jaxpr, args, branching)

    def changed(stage: Stage, state: Parts, **others: list[Spread]) -> Parts:
        results = iter(run(stage, state | others))
        return state | {n: [next(results).over(old.runs) for old in state[n]] for n in stage.writes}

    def prepared(t: Array) -> Parts:
        time = {"time": [Spread.common(t)]}
        return {s.writes[0]: run(s, time, branching=False) for s in (traced.noise, traced.schedule)}

    def chunk(index: Array, state: Parts) -> Parts:
        first = index * _CHUNK
        ahead = jax.vmap(prepared)(first + jnp.arange(_CHUNK, dtype=jnp.int32))
        low, high = jnp.maximum(start - first, 0), jnp.minimum(stop - first, _CHUNK)

        def step(offset: Array, state: Parts) -> Parts:
            row = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
            return changed(traced.step, state, **jax.tree.map(lambda x: row(x, offset), ahead))

        def masked(offset: Array, state: Parts) -> Parts:
            wanted = (low <= offset) & (offset < high)
            return jax.tree.map(partial(jnp.where, wanted), step(offset, state), state)

        if for_gpu and numbers <= _MASKED_NUMBERS:
            state = lax.fori_loop(np.int32(0), np.int32(_CHUNK), masked, state, unroll=_GPU_UNROLL)
        else:
            state = lax.fori_loop(low, high, step, state)
        due, own = (first + high) % FOLD_EVERY == 0, {"own": state["own"]}
        return state | lax.cond(due, partial(changed, traced.fold), lambda same: same, own)

    return lax.fori_loop(start // _CHUNK, (stop - 1) // _CHUNK + 1, chunk, state)


def _spread(tree: PyTree, *missing: int) -> list[Spread]:
    return [Spread.from_host(np.expand_dims(leaf, missing)) for leaf in jax.tree.leaves(tree)]


class XlaEngine:
    """A program compiled by XLA for one block shape. `for_gpu` picks the form of the loop."""

    def __init__(
        self, traced: Traced, inputs: Inputs, carry: Carry, device: jax.Device, for_gpu: bool
    ) -> None:
        self._device = device
        advance = jax.jit(partial(_advance, traced, for_gpu), donate_argnums=2)
        lowered = advance.lower(*self._placed(inputs, carry), np.zeros(2, np.int32))
        self.advance = lowered.compile(_CPU_OPTIONS if device.platform == "cpu" else None)

    def _placed(self, inputs: Inputs, carry: Carry) -> tuple[list[Array], Parts, Parts]:
        device, leaves = self._device, jax.tree.leaves(inputs.tables)
        tables = _uploads.get([device, *leaves], lambda: jax.device_put(leaves, device))
        fixed = {"streams": _spread(inputs.streams, 0), "settings": _spread(inputs.settings, 1)}
        state = {"shared": _spread(carry.shared, 0), "own": _spread(carry.own)}
        return tables, *jax.device_put((fixed, state), device)

    def load(self, inputs: Inputs, carry: Carry) -> "XlaBlock":
        return XlaBlock(self, *self._placed(inputs, carry), jax.tree.structure(carry))


class XlaBlock:
    """Runs in flight, in the device's memory."""

    def __init__(
        self, engine: XlaEngine, tables: list[Array], fixed: Parts, state: Parts, structure: PyTree
    ) -> None:
        self._advance = partial(engine.advance, tables, fixed)
        self._state, self._structure = state, structure

    def advance(self, start: int, stop: int) -> None:
        if start < stop:
            state = self._advance(self._state, np.array([start, stop], np.int32))
            # The caller sizes its spans by the clock, so the work must be done on return.
            self._state = jax.block_until_ready(state)

    def carry(self) -> Carry:
        shared = [leaf.to_host()[0] for leaf in self._state["shared"]]
        return Carry(self._structure.children()[0].unflatten(shared), self.own())

    def own(self) -> PyTree:
        return self._structure.children()[1].unflatten(
            leaf.to_host() for leaf in self._state["own"]
        )
