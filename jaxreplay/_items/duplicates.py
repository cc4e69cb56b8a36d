"""Finds equal rows among those of two pytrees."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._arrays.indexing import iota, take
from jaxreplay._step import PyTree
from jaxreplay._store import flat_bits, same_bits
from jaxreplay._xla import is_key, once, shortcut

_MAX_COMPARED = 2**25  # Elements at a time.


@functools.partial(jax.jit, inline=True)
def last_equal(wanted: PyTree, among: PyTree, mask: Array) -> Array:
    """For `[N, ...]` rows, the last of the `[M, ...]` rows in `mask` that equals each, or -1."""
    new, old = _bits(wanted), _bits(among)
    # A CPU compares hashes first, and all the rows only if two different ones have one hash.
    guess = _search([_hash(new)], [_hash(old)], mask)
    is_right = (guess < 0) | same_bits(new, [take(x, guess) for x in old], 1)
    return shortcut(is_right.all(), lambda: guess, lambda: _search(new, old, mask))


def _bits(tree: PyTree) -> list[Array]:
    def canonical(x: Array) -> Array:
        if is_key(x) or not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        return jnp.where(x == 0, 0, jnp.where(jnp.isnan(x), jnp.nan, x))

    return [x for x in flat_bits(jax.tree.map(canonical, tree), 1) if x.size]


def _hash(leaves: list[Array]) -> Array:
    rng = np.random.default_rng(0)

    def one(x: Array) -> Array:
        words = (x ^ x >> 4 * x.dtype.itemsize if x.dtype.itemsize > 2 else x).astype(jnp.uint32)
        factors = rng.integers(2**32, size=(1, x.shape[1]), dtype=np.uint32) | 1
        return (words * factors).sum(1, dtype=jnp.uint32, keepdims=True)

    return once(functools.reduce(jnp.add, map(one, leaves)))


def _search(new: list[Array], old: list[Array], mask: Array) -> Array:
    def one(row: list[Array]) -> Array:
        equal = [(x == y[None]).all(1) for x, y in zip(old, row, strict=True)]
        return jnp.where(functools.reduce(jnp.logical_and, equal, mask), iota(mask.shape), -1).max()

    rows = max(_MAX_COMPARED // sum(x.size for x in old), 1)
    return jax.vmap(one)(new) if rows >= len(new[0]) else lax.map(one, new, batch_size=rows)
