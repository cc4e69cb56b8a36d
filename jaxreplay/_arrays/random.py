"""Random integers and fractions from a JAX key, as a few fusable operations."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._arrays.indexing import signed, unsigned
from jaxreplay._xla import is_key, once

# Keeps these counters apart from those that `jax.random.split` runs through the same cipher.
_FIRST_STREAM = 0x5245504C


def key_words(key: Any) -> Array:
    """The uint32 words of one typed or legacy key."""
    if hasattr(key, "dtype") and is_key(key) and key.shape == ():
        return jax.random.key_data(key)
    if getattr(key, "dtype", None) == np.uint32 and key.shape in ((1,), (2,), (4,)):
        return key
    got = f"{key.dtype}{list(key.shape)}" if hasattr(key, "dtype") else repr(key)
    raise TypeError(f"key must be one PRNG key, such as jax.random.key(0); got {got}.")


def threefry(key: tuple[Array, Array], x: Array, y: Array) -> tuple[Array, Array]:
    """Threefry-2x32, JAX's own generator. Unrolled, since JAX runs it as a slow loop on CPU."""
    keys = (*key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    x, y = x + keys[0], y + keys[1]
    for block in range(1, 6):
        for shift in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            x = x + y
            y = ((y << shift) | (y >> (32 - shift))) ^ x
        x, y = x + keys[block % 3], y + (keys[(block + 1) % 3] + block)
    return x, y


def _high_word(a: Array, b: Array) -> Array:
    """The upper half of a 32 by 32 bit product, without 64-bit integers."""
    a0, a1, b0, b1 = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    middle = a1 * b0 + ((a0 * b0) >> 16)
    return a1 * b1 + (middle >> 16) + ((a0 * b1 + (middle & 0xFFFF)) >> 16)


def scale(high: Array, low: Array, bound: Array) -> Array:
    """`floor(bound * r / 2**64)` for the 64-bit number `r` with the words `high` and `low`."""
    middle = high * bound
    carry = middle + _high_word(low, bound) < middle
    return _high_word(high, bound) + unsigned(carry)


class Random:
    """Independent draws from one key. It lives for one trace, and counts its own calls."""

    def __init__(self, key: Any) -> None:
        words = jnp.asarray(key_words(key))
        words = jnp.pad(words, (0, 1)) if len(words) % 2 else words
        self._key = (words[0], words[1])
        for i in range(2, len(words), 2):
            self._key = jax.tree.map(once, threefry(self._key, words[i], words[i + 1]))
        self._stream = _FIRST_STREAM

    def bits(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Two uint32 arrays."""
        self._stream += 1
        counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        return threefry(self._key, jnp.full(shape, self._stream, jnp.uint32), counter)

    def branch(self, turn: Array) -> "Random":
        """Draws for one turn of a loop, independent of the other turns'."""
        self._stream += 1
        return Random(jnp.stack([*self._key, jnp.uint32(self._stream), unsigned(turn)]))

    def below(self, bound: Array, shape: tuple[int, ...]) -> Array:
        """int32s in `[0, bound)`, each from 64 bits; 0 where `bound` is 0."""
        return once(signed(scale(*self.bits(shape), unsigned(bound))))

    def fractions(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Two float32 arrays in `[0, 1)`."""
        x, y = (signed(once(word >> 8)).astype(jnp.float32) * 2.0**-24 for word in self.bits(shape))
        return x, y
