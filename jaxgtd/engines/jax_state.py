"""What a trace depends on beside the code: JAX's flags, and its copies of NumPy arrays."""

import functools
import weakref
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
from jax._src import dtypes, literals

# The flags that change what a function computes. A thread does not inherit a `with` of one.
_FLAGS: tuple[Any, ...] = (
    jax.threefry_partitionable,
    jax.default_prng_impl,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
)


def flags() -> tuple[Hashable, ...]:
    """Return this thread's values of those flags."""
    return tuple(flag.value for flag in _FLAGS)


@contextmanager
def with_flags(values: tuple[Hashable, ...], float64: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(jax.enable_x64(float64))
        for flag, value in zip(_FLAGS, values, strict=True):
            stack.enter_context(flag(value))
        yield


@functools.cache
def keep_copies_fresh() -> None:
    """Have JAX check its copy of a NumPy array before it uses that copy again.

    JAX converts an array to its own precision once, and keeps the copy for as long as any trace
    holds it. So it misses a change in the array, and hands a float32 copy to float64 code. This
    replaces the conversion for the whole process, since JAX has no way to put its own back.
    """
    copies: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()

    def converted(array: np.ndarray) -> np.ndarray:
        fresh = np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
        kept = copies.get(id(array))
        if kept is None or kept.dtype != fresh.dtype or not np.array_equal(kept, fresh):
            kept = copies[id(array)] = literals.TypedNdArray(fresh)
        return kept

    dtypes.register_canonicalize_value_handler(np.ndarray, converted)
