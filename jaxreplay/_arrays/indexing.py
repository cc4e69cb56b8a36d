"""Gathers, masks, prefix sums and searches, in the forms that compile to few kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._xla import as_bits, from_bits, is_key, once, once_unless_on_gpu, shortcut

_FEW = 128  # Up to so many, comparing all pairs is faster than sorting.


def signed(difference: Array) -> Array:
    """Reads the difference of two wrapping uint32 counters as an int32."""
    return lax.bitcast_convert_type(difference, jnp.int32)


def unsigned(x: Array) -> Array:
    return x.astype(jnp.uint32)


def divide(x: Array, by: Any) -> tuple[Array, Array]:
    """`divmod` for int32s that are not negative, which skips its sign corrections."""
    by = jnp.asarray(by, jnp.int32)
    return lax.div(x, by), lax.rem(x, by)


def iota(shape: tuple[int, ...], axis: int = 0) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis % len(shape))


def take(array: Array, index: Array) -> Array:
    """`array[index]`, where an index out of range reads the nearest end."""
    if len(array) == 1:
        return jnp.broadcast_to(array[0], index.shape + array.shape[1:])
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def align(x: Array, like: Array) -> Array:
    """Appends axes to `x` until it has the rank of `like`."""
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))


def select(mask: Array, new: Any, old: Any) -> Any:
    """`jnp.where` for each leaf, with a `mask` that spans their leading axes."""
    return jax.tree.map(lambda x, y: jnp.where(align(mask, y), x, y), new, old)


def zero_unless(mask: Array, tree: Any) -> Any:
    """Zeros every leaf where `mask`, which spans their leading axes, is false."""

    def zero(x: Array) -> Array:
        if is_key(x):
            data = zero(jax.random.key_data(x))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        return jnp.where(align(mask, x), x, jnp.zeros((), x.dtype))

    return jax.tree.map(zero, tree)


def clear_unless(mask: Array, tree: Any) -> Any:
    """`zero_unless` for stored data: it keeps every bit, and so may pass no gradient."""
    return from_bits(zero_unless(mask, as_bits(tree)), tree)


def count(mask: Array, axis: int | None = None) -> Array:
    return jnp.sum(mask.astype(jnp.int32), axis, dtype=jnp.int32)


def running_sum(x: Array, axis: int = 0) -> Array:
    """The inclusive prefix sum, as int32."""
    x = x.astype(jnp.int32)
    return x if x.shape[axis] == 1 else lax.cumsum(x, axis % x.ndim)


def running_max(x: Array) -> Array:
    """Along axis 0. With many rows, a CPU takes a tenth of the time in a loop over them."""

    def in_turn(x: Array) -> Array:
        return lax.scan(lambda most, row: (jnp.maximum(most, row),) * 2, x[0], x)[1]

    if len(x) <= 4:
        return x if len(x) == 1 else lax.cummax(x)
    return lax.platform_dependent(x, cpu=in_turn, default=lax.cummax)


def is_last(x: Array) -> Array:
    """Which of `[N]` integers are not repeated later."""
    position = iota(x.shape)
    if len(x) <= _FEW:
        return ~((x[:, None] == x[None]) & (position[:, None] < position[None])).any(1)
    x, order = lax.sort((x, position), num_keys=2)
    return jnp.ones(x.shape, bool).at[order[:-1]].set(x[:-1] != x[1:], unique_indices=True)


def bisect(holds: Callable[[Array], Array], shape: tuple[int, ...], limit: int) -> Array:
    """Binary search for the largest `n <= limit` with `holds(n)`. `holds(0)` is assumed.

    It is unrolled, and has no branch to mispredict.
    """
    found = jnp.zeros(shape, jnp.int32)
    for bit in reversed(range(limit.bit_length())):
        trial = found + (1 << bit)
        found += ((trial <= limit) & holds(trial)).astype(jnp.int32) << bit
        found = once_unless_on_gpu(found) if bit and limit >= 2048 else once(found)
    return found


def locate_by_starts(starts: Array, index: Array) -> tuple[Array, Array]:
    """Like `locate`, given the index at which each group starts."""

    def bisected() -> tuple[Array, Array]:
        group = bisect(lambda n: take(starts, n) <= index, index.shape, len(starts) - 1)
        return group, index - take(starts, group)

    def counted() -> tuple[Array, Array]:
        """Searches every 64th start, and then a block of 64: two kernels fewer than bisecting.

        A GPU fuses the first search with the draw of `index` only if it is written out.
        """
        passed = [(starts[i] <= index).astype(jnp.int32) for i in range(64, len(starts), 64)]
        block = once(functools.reduce(jnp.add, passed))[..., None]
        group = 64 * block + iota((*index.shape, 64), -1)
        offset = index[..., None] - take(starts, group)
        fits = (offset >= 0) & (group < len(starts))
        return jnp.where(fits, group, 0).max(-1), jnp.where(fits, offset, index[..., None]).min(-1)

    if not 2048 < len(starts) <= 8192:
        return bisected()
    return lax.platform_dependent(cuda=counted, default=bisected)


def locate(sizes: Array, index: Array) -> tuple[Array, Array]:
    """Lays groups of `[G]` int32 `sizes` end to end, and returns each index's group and offset.

    Examples:
        >>> [x.tolist() for x in locate(jnp.array([2, 0, 3]), jnp.array([1, 2, 4]))]
        [[0, 2, 2], [1, 0, 2]]
    """

    def search() -> tuple[Array, Array]:
        return locate_by_starts(running_sum(sizes) - sizes, index)

    if len(sizes) <= 4:
        return search()
    equal = (sizes == sizes[0]).all()
    return shortcut(equal, lambda: divide(index, jnp.maximum(sizes[0], 1)), search)
