"""Many small `[E, ...]` arrays as one. On a GPU each would cost a kernel at every add."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._step import PyTree
from jaxreplay._store.casting import Leaf
from jaxreplay._store.table import leaf_from_bits, leaf_to_bits


def pack(tree: PyTree) -> Array:
    """`[words, E]`, in the order of the leaves."""
    word, leaves = np.dtype(np.uint32), jax.tree.leaves(tree)
    rows = [leaf_to_bits(x, Leaf(x.shape[1:], x.dtype), len(x), word).T for x in leaves]
    return jnp.concatenate(rows)


def unpack(words: Array, like: PyTree) -> PyTree:
    """Undoes `pack` for a tree with the shapes and dtypes of `like`."""
    stop = 0

    def take(x: jax.ShapeDtypeStruct) -> Array:
        nonlocal stop
        leaf = Leaf(x.shape[1:], x.dtype)
        start, stop = stop, stop + math.ceil(leaf.nbytes / 4)
        return leaf_from_bits(words[start:stop].T, leaf, x.shape[:1])

    return jax.tree.map(take, like)
