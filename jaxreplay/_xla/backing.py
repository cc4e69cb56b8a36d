"""Gathers from and scatters to the backing arrays of a store, on each backend.

A TPU gathers from and scatters to an array as it lies only by whole rows of a multiple of 128
elements. For any other width it converts the array at every call, and for parts of rows it loops.
So a row holds several slots, `pitch` elements apart, and a TPU moves whole rows and shifts them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._xla.loops import vary_like
from jaxreplay._xla.ordering import after, once

STORE_SCOPE = "jaxreplay_store"
"""The `named_scope` of reads and writes of a store, by which `assert_in_place` finds its arrays."""

_CACHE_LINE = 64  # bytes
_BLOCK = 4096  # slots
_MANY = 1024  # slots

ROW = 128


def padded_rows(rows: int, dtype: Any) -> int:
    """A TPU tiles bytes 32 rows deep if that takes no padding, and then copies them to gather."""
    return rows + (8 - rows) % 32 if dtype == jnp.uint8 else rows


def _place(array: Array, slot: Array, pitch: int) -> tuple[Array, Array]:
    """Each slot's row, and its position among the slots of that row."""
    slot = slot.astype(jnp.uint32)
    per_row = jnp.uint32(array.shape[1] // pitch)
    return lax.div(slot, per_row).astype(jnp.int32), lax.rem(slot, per_row).astype(jnp.int32)


def _flat_index(array: Array, slot: Array, pitch: int, start: int) -> Array:
    """A CPU moves many slots faster with one index each than with a row and a column."""
    if array.shape[1] % pitch == 0:
        return slot * pitch + start
    row, position = _place(array, slot, pitch)
    return row * array.shape[1] + position * pitch + start


def _gather(array: Array, slot: Array, pitch: int, start: int, stop: int) -> Array:
    row, position = _place(array, slot, pitch)
    index = jnp.stack([row, position * pitch + start], axis=1)
    dimensions = lax.GatherDimensionNumbers((1,), (0,), (0, 1))
    return lax.gather(array, index, dimensions, (1, stop - start), mode="clip")


def _moved(rows: Array, by: int, width: int) -> Array:
    """Moves rows to the right, and cuts them or pads them with zeros. `jnp` traces slowly."""
    rows = lax.slice_in_dim(rows, max(-by, 0), min(width - by, rows.shape[1]), axis=1)
    before = max(by, 0)
    padding = (0, 0, 0), (before, width - before - rows.shape[1], 0)
    return lax.pad(rows, np.zeros((), rows.dtype), padding)


def _by_bit(number: Array, bit: int, where_set: Array, elsewhere: Array) -> Array:
    is_set = lax.ne(lax.bitwise_and(number, np.int32(1 << bit)), np.int32(0))
    return lax.select(lax.broadcast_in_dim(is_set, elsewhere.shape, (0,)), where_set, elsewhere)


def _gather_rows(array: Array, slot: Array, pitch: int, start: int, stop: int) -> Array:
    row, position = _place(array, slot, pitch)
    dimensions = lax.GatherDimensionNumbers((1,), (0,), (0,))
    found = lax.gather(array, row[:, None], dimensions, (1, array.shape[1]), mode="clip")
    for bit in reversed(range((array.shape[1] // pitch - 1).bit_length())):
        span = pitch << bit
        found = _by_bit(position, bit, _moved(found, -span, span), _moved(found, 0, span))
    return _moved(found, -start, stop - start)


def _prefetched(array: Array, slot: Array, pitch: int, start: int, stop: int) -> Array:
    """Returns `slot`, after touching each cache line that a gather will need.

    A CPU copying slot after slot waits for each in turn; a pass that reads one word of each line
    has many misses in flight at once. It halves the time of scattered reads.
    """
    if not (array.dtype == jnp.uint32 and 8 < stop - start <= 128 and 16 <= len(slot) <= 4096):
        return slot
    columns = sorted({*range(start, stop, _CACHE_LINE // 4), stop - 1})
    seen: Any = sum(_gather(array, slot, pitch, column, column + 1)[:, 0] for column in columns)
    slot = once(slot | (seen.astype(jnp.int32) & (slot >> 31)))  # Real slots are not negative.
    return after(slot, slot)  # A second user keeps the pass from merging with the gather.


Access = Literal["scattered", "runs", "fused", "bulk", "apart"]
"""The access pattern: random slots; `runs` of neighbours, which the hardware prefetches; `fused`
into one consumer that every later write depends on; all slots in `bulk`; or each leaf `apart`."""


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6), inline=True)
def gather(
    array: Array, slot: Array, pitch: int, start: int, stop: int, how: Access, fuse: bool = False
) -> Array:
    """Elements `start` to `stop` of `[N]` slots. A slot out of range reads some others.

    With `fuse`, the caller has whatever it computes from them `materialized`.
    """
    window = pitch, start, stop

    def on_cpu(array: Array, slot: Array) -> Array:
        if how == "runs" and len(slot) >= _MANY and array.size < 2**31:
            index = once(_flat_index(array, slot, pitch, start))[:, None]
            dimensions = lax.GatherDimensionNumbers((1,), (), (0,))
            return lax.gather(array.ravel(), index, dimensions, (stop - start,), mode="clip")
        slot = _prefetched(array, slot, *window) if how == "scattered" else slot
        return _gather(array, slot, *window)

    def on_tpu(array: Array, slot: Array) -> Array:
        if how != "bulk" or len(slot) <= _BLOCK:
            return _gather_rows(array, slot, *window)
        # All the rows at once would take several times the array's memory.
        blocks = jnp.pad(slot, (0, -len(slot) % _BLOCK)).reshape(-1, _BLOCK)
        found = lax.map(lambda block: _gather_rows(array, block, *window).T, blocks)
        return found.swapaxes(0, 1).reshape(stop - start, -1).T[: len(slot)]

    def on_gpu(array: Array, slot: Array) -> Array:
        found = _gather(array, slot, *window)
        return found if fuse or how in ("fused", "bulk") else lax.optimization_barrier(found)

    return lax.platform_dependent(array, slot, cpu=on_cpu, tpu=on_tpu, default=on_gpu)


def _scatter_rows(combine: Callable[..., Array], array: Array, row: Array, values: Array) -> Array:
    """In pieces: under `vmap` a TPU flattens, and so copies, an array to write 1,024 rows."""

    def one(array: Array, row: Array, values: Array) -> Array:
        dimensions = lax.ScatterDimensionNumbers((1,), (0,), (0,))
        return combine(array, row[:, None], values, dimensions, mode="promise_in_bounds")

    @jax.custom_batching.custom_vmap
    def write(array: Array, row: Array, values: Array) -> Array:
        axis = row.ndim - 1
        piece = max(1023 // math.prod(row.shape[:-1]), 1)
        each = functools.reduce(lambda fn, _: jax.vmap(fn), range(axis), one)
        if axis == 0 or row.shape[-1] <= piece:
            return each(array, row, values)

        def step(i: Array, array: Array) -> Array:  # The last piece may write some rows again.
            parts = (lax.dynamic_slice_in_dim(x, i * piece, piece, axis) for x in (row, values))
            return each(array, *parts)

        return lax.fori_loop(0, -(-row.shape[-1] // piece), step, array)

    @write.def_vmap
    def rule(size: int, batched: Any, *args: Array) -> tuple[Array, bool]:
        pairs = zip(args, batched, strict=True)
        return write(*(x if mapped else lax.broadcast(x, (size,)) for x, mapped in pairs)), True

    return write(*vary_like((array, row, values)))


Repeats = Literal["none", "agree", "largest"]
"""Repeated writes to one slot: there are `none`, they all `agree`, or the `largest` wins."""


@functools.partial(jax.jit, static_argnums=(2, 3, 5), inline=True)
def scatter(
    array: Array, slot: Array, pitch: int, start: int, values: Array, repeats: Repeats
) -> Array:
    """Writes `[N, n]` unsigned `values` from element `start` of each slot. -1 is skipped."""

    def on_tpu(array: Array, slot: Array, values: Array) -> Array:
        # Slots may share a row, so each is zeroed by a minimum and then set by a maximum. Skipped
        # ones change nothing in row 0: TPUs are reported to wrap rows that are out of range.
        row, position = _place(array, jnp.maximum(slot, 0), pitch)

        def in_row(x: Array) -> Array:
            x = _moved(jnp.where(slot[:, None] >= 0, x, 0), start, pitch)
            for bit in range((array.shape[1] // pitch - 1).bit_length()):
                width = min(2 * pitch << bit, array.shape[1])
                x = _by_bit(position, bit, _moved(x, pitch << bit, width), _moved(x, 0, width))
            return _moved(x, 0, array.shape[1])

        array = _scatter_rows(lax.scatter_min, array, row, ~in_row(~jnp.zeros_like(values)))
        return _scatter_rows(lax.scatter_max, array, row, in_row(values))

    def elsewhere(array: Array, slot: Array, values: Array, flat: bool = False) -> Array:
        skipped = ~lax.iota(jnp.int32, len(slot))  # Dropped, yet unique.
        if flat:
            target = array.ravel()
            index = jnp.where(slot >= 0, _flat_index(array, slot, pitch, start), skipped)[:, None]
            dimensions = lax.ScatterDimensionNumbers((1,), (), (0,))
        else:
            target = array
            row, position = _place(array, jnp.maximum(slot, 0), pitch)
            index = jnp.stack([jnp.where(slot >= 0, row, skipped), position * pitch + start], 1)
            dimensions = lax.ScatterDimensionNumbers((1,), (0,), (0, 1))
        how: Any = {"mode": "drop", "unique_indices": repeats == "none"}
        if repeats == "largest":
            target = lax.scatter(target, index, jnp.zeros_like(values), dimensions, **how)
        combine = lax.scatter_max if repeats == "largest" else lax.scatter
        return combine(target, index, values, dimensions, **how).reshape(array.shape)

    if not len(slot):
        return array
    on_cpu = functools.partial(elsewhere, flat=len(slot) >= _MANY and array.size < 2**31)
    return lax.platform_dependent(array, slot, values, cpu=on_cpu, tpu=on_tpu, default=elsewhere)


def written_once_more(array: Array, slot: Array, values: Array) -> Array:
    """Writes the first element of an upcoming `scatter` in advance.

    Inside a `cond`, a CPU copies the levels of a sum tree that are written only once.
    """

    def on_cpu(array: Array) -> Array:
        return scatter(array, slot[:1], 1, 0, values[:1], "none")

    return lax.platform_dependent(array, cpu=on_cpu, default=lambda array: array)
