"""The reference engine: nested `vmap`s in a loop, compiled by XLA for any device.

Runs lie on the last axes, so that XLA's vector loops go over runs. The loop goes by *chunks* of
steps that start at fixed multiples of the absolute step. A chunk's random words and step sizes are
made at once, which takes most of the small kernels out of a step. A span's ends are run-time
arguments, and every step runs the same code wherever the span is cut.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxgtd.engines.program import FOLD_EVERY, Carry, Inputs, Program, PyTree
from jaxgtd.engines.reuse import LastUsed

_CHUNK = 32  # divides FOLD_EVERY
_GPU_UNROLL = 4
# Masking a step rewrites all of its state, which would swamp a step that writes one row of a pool.
_MASKED_NUMBERS = 4096

_uploads = LastUsed()


def _runs_last(tree: PyTree, axes: int) -> PyTree:
    return jax.tree.map(lambda leaf: np.moveaxis(leaf, range(axes), range(-axes, 0)), tree)


def _runs_first(tree: PyTree, axes: int) -> PyTree:
    def moved(leaf: Array) -> np.ndarray:
        return np.moveaxis(np.asarray(leaf), range(-axes, 0), range(axes)).copy()

    return jax.tree.map(moved, tree)


def _advance(
    program: Program, unroll: int, inputs: Inputs, carry: Carry, start: Array, stop: Array
) -> Carry:
    tables, streams, settings = inputs
    across, down = (jax.tree.leaves(part)[0].shape[-1] for part in (streams, settings))

    def over_runs(function: Any, by_stream: Any, by_setting: Any) -> Any:
        one_setting = jax.vmap(function, by_stream, -1, axis_size=across)
        return jax.vmap(one_setting, by_setting, -2, axis_size=down)

    sample = jax.vmap(program.sample, (None, -1, -1, -1), -1)
    update = over_runs(
        program.update, (None, -1, None, -1, -1, None), (None, None, -1, -2, None, -1)
    )
    fold = over_runs(program.fold, -1, -2)

    def tabulate(stage: Any, leaves: PyTree, times: Array) -> PyTree:
        return jax.vmap(jax.vmap(stage, (-1, None), -1), (None, 0))(leaves, times)

    def chunk(index: Array, carry: Carry) -> Carry:
        first = index * _CHUNK
        times = first + jnp.arange(_CHUNK, dtype=jnp.int32)
        ahead = tabulate(program.noise, streams, times), tabulate(program.schedule, settings, times)
        low, high = jnp.maximum(start - first, 0), jnp.minimum(stop - first, _CHUNK)

        def step(offset: Array, carry: Carry) -> Carry:
            noise, scheduled = jax.tree.map(
                lambda leaf: lax.dynamic_index_in_dim(
                    leaf, offset, 0, False, allow_negative_indices=False
                ),
                ahead,
            )
            shared, drawn = sample(tables, streams, carry.shared, noise)
            return Carry(shared, update(tables, streams, settings, carry.own, drawn, scheduled))

        def masked(offset: Array, carry: Carry) -> Carry:
            wanted = (low <= offset) & (offset < high)
            return jax.tree.map(partial(jnp.where, wanted), step(offset, carry), carry)

        if unroll > 1:
            # A GPU asks the host about every turn of a loop whose length it does not know.
            carry = lax.fori_loop(np.int32(0), np.int32(_CHUNK), masked, carry, unroll=unroll)
        else:
            carry = lax.fori_loop(low, high, step, carry)
        due = (first + high) % FOLD_EVERY == 0
        return carry._replace(own=lax.cond(due, fold, lambda own: own, carry.own))

    return lax.fori_loop(start // _CHUNK, (stop - 1) // _CHUNK + 1, chunk, carry)


def _unroll(carry: Carry, device: jax.Device) -> int:
    sizes = [np.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(carry.shared)]
    sizes += [np.prod(leaf.shape[2:]) for leaf in jax.tree.leaves(carry.own)]
    return _GPU_UNROLL if device.platform != "cpu" and sum(sizes) <= _MASKED_NUMBERS else 1


class XlaEngine:
    """A program compiled by XLA for one block shape."""

    def __init__(self, program: Program, inputs: Inputs, carry: Carry, device: jax.Device) -> None:
        self.device = device
        advance = jax.jit(partial(_advance, program, _unroll(carry, device)), donate_argnums=1)
        time = np.int32(0)
        with jax.default_matmul_precision("highest"):
            self.advance = advance.lower(*self._place(inputs, carry), time, time).compile()

    def _place(self, inputs: Inputs, carry: Carry) -> tuple[Inputs, Carry]:
        def put(tree: PyTree) -> PyTree:
            # The carry is overwritten in place, so it must not share the caller's memory.
            return jax.device_put(jax.tree.map(partial(np.array, order="C"), tree), self.device)

        leaves, structure = jax.tree.flatten(inputs.tables)
        tables = _uploads.get([self.device, *leaves], lambda: jax.device_put(leaves, self.device))
        streams, settings = put(_runs_last((inputs.streams, inputs.settings), 1))
        return (
            Inputs(jax.tree.unflatten(structure, tables), streams, settings),
            put(Carry(_runs_last(carry.shared, 1), _runs_last(carry.own, 2))),
        )

    def load(self, inputs: Inputs, carry: Carry) -> "XlaBlock":
        return XlaBlock(self, *self._place(inputs, carry))


class XlaBlock:
    """Runs in flight, in the device's memory."""

    def __init__(self, engine: XlaEngine, inputs: Inputs, state: Carry) -> None:
        self._engine, self._inputs, self._state = engine, inputs, state

    def advance(self, start: int, stop: int) -> None:
        if start < stop:
            state = self._engine.advance(self._inputs, self._state, np.int32(start), np.int32(stop))
            # The caller sizes its spans by the clock, so the work must be done on return.
            self._state = jax.block_until_ready(state)

    def carry(self) -> Carry:
        return Carry(_runs_first(self._state.shared, 1), _runs_first(self._state.own, 2))
