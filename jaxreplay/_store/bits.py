"""Arrays as unsigned integers, which no backend rounds, widens or canonicalises on the way."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._schema import Leaf
from jaxreplay._xla import is_key

WORD = np.dtype(np.uint32)


def unit_of(leaf: Leaf) -> np.dtype[Any]:
    """The unsigned integer that `leaf` is made of."""
    size = 4 if is_key(leaf) else leaf.dtype.itemsize // (2 if leaf.dtype.kind == "c" else 1)
    return np.dtype(f"uint{8 * size}")


def leaf_to_bits(x: Array, leaf: Leaf, rows: int, storage: Any) -> Array:
    if is_key(leaf):
        x = jax.random.key_data(x)
    elif leaf.dtype.kind == "c":
        x = jnp.stack([x.real, x.imag], axis=-1)
    unit = unit_of(leaf)
    bits = x.astype(unit) if x.dtype == bool else lax.bitcast_convert_type(x, unit)
    bits = bits.reshape(rows, leaf.nbytes // unit.itemsize)
    spare = -leaf.nbytes % storage.itemsize // unit.itemsize
    return (jnp.pad(bits, ((0, 0), (0, spare))) if spare else bits).view(storage)


def leaf_from_bits(bits: Array, leaf: Leaf, leading: tuple[int, ...]) -> Array:
    """Reads `[rows, columns]` unsigned integers as a leaf for each row."""
    unit, shape = unit_of(leaf), leading + leaf.shape
    bits = bits.view(unit)[:, : leaf.nbytes // unit.itemsize]
    if is_key(leaf):
        impl = jax.random.key_impl(jnp.zeros((), leaf.dtype))
        return jax.random.wrap_key_data(bits.reshape(*shape, leaf.dtype.itemsize // 4), impl=impl)
    if leaf.dtype.kind == "c":
        parts = lax.bitcast_convert_type(bits, jnp.finfo(leaf.dtype).dtype).reshape(*shape, 2)
        return lax.complex(parts[..., 0], parts[..., 1])
    x = bits != 0 if leaf.dtype == bool else lax.bitcast_convert_type(bits, leaf.dtype)
    return x.reshape(shape)


def pack(tree: Any) -> Array:
    """Small `[E, ...]` arrays as one `[words, E]`. On a GPU each would cost a kernel per add."""
    leaves = [(x, Leaf(x.shape[1:], x.dtype)) for x in jax.tree.leaves(tree)]
    return jnp.concatenate([leaf_to_bits(x, leaf, len(x), WORD).T for x, leaf in leaves])


def unpack(words: Array, like: Any) -> Any:
    """Undoes `pack` for a tree with the shapes and dtypes of `like`."""
    stop = 0

    def take(x: jax.ShapeDtypeStruct) -> Array:
        nonlocal stop
        leaf = Leaf(x.shape[1:], x.dtype)
        start, stop = stop, stop + math.ceil(leaf.nbytes / 4)
        return leaf_from_bits(words[start:stop].T, leaf, x.shape[:1])

    return jax.tree.map(take, like)
