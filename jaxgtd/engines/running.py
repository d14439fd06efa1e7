"""Advancing blocks of runs, in spans that are short enough for Ctrl-C to be heard."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

import jax
import numpy as np

from jaxgtd.engines import jax_state
from jaxgtd.engines.program import Block, Carry, Engine, Inputs
from jaxgtd.typing import PyTree

Item = TypeVar("Item")

_SPAN_SECONDS = 0.1
_FIRST_SPAN_WORK = 2**22


class Pace:
    """Sizes a block's spans by the clock. The first is sized by the `numbers` in its runs."""

    def __init__(self, numbers: int) -> None:
        self._span = _FIRST_SPAN_WORK // numbers

    def advance(self, block: Block, start: int, stop: int) -> int:
        """Make one span of steps towards `stop`, and return how many it had."""
        end = (start + max(self._span, block.granule)) // block.granule * block.granule
        steps, began = min(end, stop) - start, time.perf_counter()
        block.advance(start, start + steps)
        affordable = steps * _SPAN_SECONDS / max(time.perf_counter() - began, 1e-6)
        if end <= stop or affordable > self._span:
            self._span = int(min(affordable, 8 * max(self._span, steps)))
        return steps


def on_threads(
    work: Callable[[Item, threading.Event], None], items: Iterable[Item], threads: int
) -> None:
    """Call `work` on each item. Ctrl-C or an error sets its event, and waits for it to return."""
    queue, taking, stop = iter(items), threading.Lock(), threading.Event()

    def serve() -> None:
        while not stop.is_set():
            with taking:
                item = next(queue, None)
            if item is None:
                return
            work(item, stop)

    with ThreadPoolExecutor(threads, "jaxgtd") as pool:
        try:
            running = {pool.submit(serve) for _ in range(threads)}
            while running:  # on Windows, Ctrl-C is heard only between waits
                ended, running = wait(running, _SPAN_SECONDS, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
        finally:
            stop.set()


def block_of(
    inputs: Inputs, carry: Carry, shape: tuple[int, int], corner: tuple[int, int] = (0, 0)
) -> tuple[Inputs, Carry]:
    """Return the block that starts at a corner of a grid. Padding repeats the last run."""
    rows, columns = (
        np.minimum(first + np.arange(size), count - 1)
        for first, size, count in zip(corner, shape, inputs.shape, strict=True)
    )

    def taken(tree: PyTree, *index: np.ndarray) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[np.ix_(*index)], tree)

    part = Inputs(inputs.tables, taken(inputs.streams, columns), taken(inputs.settings, rows))
    return part, Carry(taken(carry.shared, columns), taken(carry.own, rows, columns))


def advance_grid(
    engine: Engine, shape: tuple[int, int], inputs: Inputs, carry: Carry, span: range, threads: int
) -> Carry:
    """Return a grid of NumPy arrays after the steps in `span`. `shape` is the engine's block."""
    result = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), carry)
    flags = jax_state.flags(), jax.enable_x64.value

    def finish(corner: tuple[int, int], stop: threading.Event) -> None:
        given, t = block_of(inputs, carry, shape, corner), span.start
        pace = Pace(1 + sum(min(x.size, 4096 * shape[1]) for x in jax.tree.leaves(given[1])))
        with jax_state.with_flags(*flags):
            block = engine.load(*given)
            while t < span.stop and not stop.is_set():
                t += pace.advance(block, t, span.stop)
            found = jax.device_get(block.carry())
        rows, columns = (slice(at, at + size) for at, size in zip(corner, shape, strict=True))
        for wholes, parts, index in zip(result, found, [(columns,), (rows, columns)], strict=True):
            for whole, part in zip(jax.tree.leaves(wholes), jax.tree.leaves(parts), strict=True):
                whole[index] = part[tuple(map(slice, whole[index].shape))]

    down, across = (range(0, count, size) for count, size in zip(inputs.shape, shape, strict=True))
    on_threads(finish, itertools.product(down, across), threads)
    return result
