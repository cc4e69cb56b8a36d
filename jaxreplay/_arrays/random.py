"""Random integers and fractions from a key. Draws of different `stream`s are independent."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._arrays.indexing import iota, signed, take, unsigned
from jaxreplay._xla import is_key, once, shortcut, threefry

# Keeps these counters apart from those that `jax.random` runs through the same cipher.
_BITS = 0x5245504C
_KEYS = 0x4B455953

_BLOCK = 4096


def key_words(key: Any) -> Array:
    """The uint32 words of one typed or legacy key."""
    if hasattr(key, "dtype") and is_key(key) and key.shape == ():
        return jax.random.key_data(key)
    if getattr(key, "dtype", None) == np.uint32 and key.shape in ((1,), (2,), (4,)):
        return key
    got = f"{key.dtype}{list(key.shape)}" if hasattr(key, "dtype") else repr(key)
    raise TypeError(f"key must be one PRNG key, such as jax.random.key(0); got {got}.")


def as_key(words: Any) -> Array:
    """A Threefry key that depends on all the words of a key of any generator."""
    words = jnp.asarray(words)
    if len(words) == 4:
        words = once(jnp.stack(threefry(words[:2], words[2], words[3])))
    return jax.random.wrap_key_data(jnp.pad(words, (0, 2 - len(words))), impl="threefry2x32")


def fold_in(key: Array, number: Any) -> Array:
    pair = threefry(key_words(key), jnp.uint32(_KEYS), jnp.asarray(number).astype(jnp.uint32))
    return as_key(jnp.stack(pair))


def bits(key: Array, shape: tuple[int, ...], stream: int = 0) -> tuple[Array, Array]:
    """Two uint32 arrays."""
    counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return threefry(key_words(key), jnp.full(shape, _BITS + stream, jnp.uint32), counter)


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


def scale_wide(high: Array, low: Array, bound_high: Array, bound_low: Array) -> tuple[Array, Array]:
    """Like `scale`, for a 64-bit bound. Returns the two words of the result."""
    middle = [_high_word(low, bound_low), low * bound_high, high * bound_low]
    lower = [high * bound_high, _high_word(low, bound_high), _high_word(high, bound_low)]
    carry, result = _sum_with_carry([*lower, _sum_with_carry(middle)[0]])
    return _high_word(high, bound_high) + carry, result


def _sum_with_carry(words: list[Array]) -> tuple[Array, Array]:
    carry, total = jnp.zeros_like(words[0]), words[0]
    for word in words[1:]:
        total += word
        carry += unsigned(total < word)
    return carry, total


def uniform_integers(key: Array, bound: Array, shape: tuple[int, ...], stream: int = 0) -> Array:
    """Draws int32s in `[0, bound)` from 64 bits each, or 0 where `bound` is 0.

    It is faster than `jax.random.randint`. Draws with one key and different `stream`s are
    independent.

    Examples:
        >>> uniform_integers(jax.random.key(0), jnp.int32(1), (2,)).tolist()
        [0, 0]
    """
    return once(signed(scale(*bits(key, shape, stream), unsigned(bound))))


def distinct_integers(key: Array, bound: Array, size: int) -> Array:
    """Draws `[size]` int32s in `[0, bound)` without replacement, followed by -1 if they run out.

    These are the first steps of a Fisher-Yates shuffle: step `i` swaps position `i` with a position
    `j[i] >= i`, and yields what was there. Only swapped positions are tracked.
    """
    i = iota((size,))
    j = i + uniform_integers(key, jnp.maximum(bound - i, 0), (size,))

    def shuffled() -> Array:
        # `origin[k]` becomes what position `k` has at step `k`: what the last swap there brought.
        target = jnp.where(j > i, j, size)
        origin = jnp.full(size, -1, jnp.int32).at[target].max(i, mode="drop")
        origin = jnp.where(origin < 0, i, origin)
        for _ in range((size - 1).bit_length()):  # Pointer doubling.
            origin = take(origin, origin)
        position, step = lax.sort((j, i), num_keys=2)
        was_swapped = jnp.pad(position[1:] == position[:-1], (1, 0))
        found = jnp.where(was_swapped, take(origin, jnp.roll(step, 1)), position)
        return jnp.zeros_like(j).at[step].set(found, unique_indices=True)

    if size < 2:
        return jnp.where(i < bound, j, -1)
    in_order = lax.sort(j, is_stable=False)
    return jnp.where(
        i < bound, shortcut((in_order[1:] != in_order[:-1]).all(), lambda: j, shuffled), -1
    )


def fractions(key: Array, shape: tuple[int, ...], stream: int = 0) -> tuple[Array, Array]:
    """Two float32 arrays in `[0, 1)`."""
    x, y = (signed(once(word >> 8)).astype(jnp.float32) for word in bits(key, shape, stream))
    return x * 2.0**-24, y * 2.0**-24


def geometric_integers(key: Array, rate: Array, bound: Array, stream: int = 0) -> Array:
    """Draws int32s `n` in `[0, bound)` in proportion to `exp(rate * n)`, for a `rate` of 0 or less.

    The result is shaped like `bound`. It draws a block and then a number in it, since one float32
    cannot reach every integer. `stream` is as for `uniform_integers`.

    Examples:
        >>> geometric_integers(jax.random.key(0), jnp.float32(-100), jnp.array([5, 9])).tolist()
        [0, 0]
    """

    def invert(fraction: Array, bound: Array) -> Array:
        size = bound.astype(jnp.float32)
        n = jnp.log1p(fraction * jnp.expm1(size * rate)) / rate
        n = jnp.where(rate < 0, n, fraction * size).astype(jnp.int32)
        return jnp.maximum(jnp.minimum(n, bound - 1), 0)

    coarse, fine = fractions(key, bound.shape, stream)
    start = invert(coarse, bound) & -_BLOCK
    return once(start + invert(fine, jnp.minimum(bound - start, _BLOCK)))
