"""Small thread-safe caches: for compiled engines, and for copies of tables."""

import functools
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxgtd.engines.jax_state import flags
from jaxgtd.typing import PyTree

Made = TypeVar("Made")


def signature(tree: PyTree) -> Hashable:
    """Return what a trace of `tree` depends on: its structure, shapes and types, and flags."""
    leaves, structure = jax.tree.flatten(tree)
    kinds = tuple((np.shape(leaf), np.result_type(getattr(leaf, "dtype", leaf))) for leaf in leaves)
    return structure, kinds, jax.enable_x64.value, flags()


class Recent:
    """The last few values made. Keys need only equality, since a user's learner may not hash."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._entries: list[tuple[object, Any]] = []

    def _same(self, left: Any, right: Any) -> bool:
        return bool(left == right)

    def get(self, key: object, make: Callable[[], Made]) -> Made:
        # Making the value under the lock has threads wait for it, instead of each making its own.
        with self._lock:
            found = (at for at, (known, _) in enumerate(self._entries) if self._same(known, key))
            at = next(found, None)
            entry = (key, make()) if at is None else self._entries.pop(at)
            self._entries = [entry, *self._entries[: self._size - 1]]
            return entry[1]


class _SameObjects(Recent):
    def _same(self, left: Sequence[Any], right: Sequence[Any]) -> bool:
        return len(left) == len(right) and all(map(operator.is_, left, right))


@functools.cache
def table_copies(place: Hashable) -> Recent:
    """Return the cache of an engine and device: all blocks of a group share the same tables."""
    return _SameObjects(1)


def tables_on(device: jax.Device, tables: PyTree) -> PyTree:
    """Return a group's tables as arrays on a device."""
    leaves, structure = jax.tree.flatten(tables)
    copies = table_copies(device).get(leaves, lambda: jax.device_put(leaves, device))
    return jax.tree.unflatten(structure, copies)
