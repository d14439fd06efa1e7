"""JAX keys in a user's state, as the plain words that an engine and a folder can hold."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from jaxgtd.kernels.parameters import is_key
from jaxgtd.typing import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _StoredKey:
    words: Array
    implementation: Hashable = field(metadata={"static": True})


def stored(state: PyTree) -> PyTree:
    def as_array(leaf: PyTree) -> PyTree:
        if is_key(leaf):
            return _StoredKey(jax.random.key_data(leaf), jax.random.key_impl(leaf))
        return jnp.asarray(leaf)

    return jax.tree.map(as_array, state)


def restored(state: PyTree) -> PyTree:
    def as_given(node: PyTree) -> PyTree:
        if isinstance(node, _StoredKey):
            return jax.random.wrap_key_data(node.words, impl=node.implementation)
        return node

    return jax.tree.map(as_given, state, is_leaf=lambda node: isinstance(node, _StoredKey))
