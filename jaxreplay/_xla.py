"""Workarounds for the compiler. None changes a value; each says what XLA does without it."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

T = TypeVar("T")

STORE_SCOPE = "jaxreplay_store"
"""The `named_scope` of reads and writes of a store, by which `assert_in_place` finds its arrays."""

_CACHE_LINE = 64  # bytes
_BLOCK = 4096  # slots
_MANY = 1024  # slots


def is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


# Values


def threefry(key: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Threefry-2x32, the cipher of `jax.random`. On a CPU that runs as a loop of many kernels,
    which makes an add and a sample take 1.1 to 1.4 times as long. Unrolled, it is one."""
    keys = (key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    x, y = x + keys[0], y + keys[1]
    for block in range(1, 6):
        for shift in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            x = x + y
            y = ((y << shift) | (y >> (32 - shift))) ^ x
        x, y = x + keys[block % 3], y + (keys[(block + 1) % 3] + block)
    return x, y


def any_bit(x: Array) -> Array:
    """Whether any of the unsigned integers along the last axis is not 0.

    A CPU writes out the operand of a plain reduction first. It fuses one of two operands, such as
    two halves, which takes a quarter of the time.
    """
    half = -(-x.shape[-1] // 2)
    halves = x[..., :half], x[..., x.shape[-1] - half :]
    zero = np.zeros((), x.dtype)
    a, b = lax.reduce(halves, (zero, zero), lambda p, q: (p[0] | q[0], p[1] | q[1]), [x.ndim - 1])
    return a | b != 0


def as_bits(tree: Any) -> Any:
    """Narrow floats as integers. XLA moves them by way of float32, which rewrites their NaNs."""

    def bits(x: Array) -> Array:
        narrow = not is_key(x) and jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
        return x.view(f"uint{8 * x.dtype.itemsize}") if narrow else x

    return jax.tree.map(bits, tree)


def from_bits(tree: Any, like: Any) -> Any:
    """Undoes `as_bits(like)`."""
    return jax.tree.map(lambda x, y: x if x.dtype == y.dtype else x.view(y.dtype), tree, like)


# Ordering


def once(x: Array) -> Array:
    """Returns the integers `x` unchanged, but makes XLA compute them once for all their users.

    XLA repeats a chain of cheap operations, such as a whole cipher, inside every kernel that
    uses its result. It does not repeat a division, and this one, by 1, vanishes once compiled.
    (On CPU `optimization_barrier` is removed before kernels are formed, up to JAX 0.10.)
    """
    return lax.div(x, (x & 1) | 1)


def once_unless_on_gpu(x: Array) -> Array:
    """`once`, for the steps of a long search. A GPU fuses those into fewer kernels without it."""
    return lax.platform_dependent(x, cuda=lambda x: x, default=once)


def after(x: Array, *earlier: Any, axes: int = 0) -> Array:
    """Returns `x` unchanged, but makes XLA compute the leaves of `earlier` first.

    XLA copies a whole array before writing it, unless every read of the old value feeds the
    write. This adds a zero that XLA cannot fold. If all arrays share some leading `axes`, the
    zero has those too, which saves a GPU the kernel that a scalar would need.
    """
    # Use a sum: XLA folds `x or True` and drops the dependency.
    seen = jnp.zeros(x.shape[:axes], jnp.uint32)
    for leaf in jax.tree.leaves(earlier):
        if leaf.size:
            leaf = jax.random.key_data(leaf) if is_key(leaf) else leaf
            # An axis that is explicitly sharded cannot be cut down to one element.
            aval: Any = jax.typeof(leaf)
            whole = [i < axes or name is not None for i, name in enumerate(aval.sharding.spec)]
            limits = [n if kept else 1 for n, kept in zip(leaf.shape, whole, strict=True)]
            corner = lax.slice(leaf, (0,) * leaf.ndim, limits).astype(bool)
            rest = tuple(range(axes, leaf.ndim))
            corner = corner.any(rest) if any(whole[axes:]) else corner.squeeze(rest)
            seen += corner.astype(jnp.uint32)
    zero = once(seen >> 31).astype(x.dtype)
    return x ^ zero.reshape(zero.shape + (1,) * (x.ndim - axes))


class Reads:
    """The reads of a store that one call makes, so that its results can depend on them all."""

    def __init__(self) -> None:
        self._trace = _trace_state()
        self._results = list[Array]()

    def record(self, result: Array) -> None:
        if _trace_state() == self._trace:  # What a view reads inside a loop must stay there.
            self._results.append(result)

    def before(self, x: Array) -> Array:
        """`[B]` `x`, such that a write that depends on it follows every read."""
        batched = [r for r in self._results if r.shape[:1] == x.shape]
        others = [r for r in self._results if r.shape[:1] != x.shape]
        return after(after(x, others) if others else x, batched, axes=1)


def _trace_state() -> Any:
    core: Any = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core
    return core.get_opaque_trace_state()


def materialized(tree: T) -> T:
    """Makes a GPU compute each leaf once. It would repeat a gather inside each of its consumers,
    and so lose the order that `after` gives."""

    def on_gpu(tree: T) -> T:
        return jax.tree.map(lambda x: x if is_key(x) else lax.optimization_barrier(x), tree)

    return lax.platform_dependent(tree, cpu=lambda x: x, tpu=lambda x: x, default=on_gpu)


def for_each_row(x: Array, rows: Array) -> Array:
    """`x` once for each of `rows`. A GPU would work on a plain broadcast first, in a kernel."""
    x = lax.broadcast(x, (len(rows),))
    return lax.platform_dependent(x, cpu=lambda x: x, default=lambda x: after(x, rows, axes=1))


_ORDERING_OPTIONS = (
    "xla_cpu_copy_insertion_use_region_analysis",
    "xla_gpu_copy_insertion_use_region_analysis",
)


@functools.cache
def ordering_options() -> dict[str, bool]:
    """The options with which XLA orders a read before a write itself, as far as it has them."""
    nothing = jax.jit(lambda: 0).lower()
    options = {}
    for name in _ORDERING_OPTIONS:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            nothing.compile({name: True})
            options[name] = True
    return options


# Loops


def prefixes(join: Callable[[T, T], T], terms: T, in_parallel: Callable[[T], T]) -> T:
    """The running `join` along axis 0, from zeros. On a CPU a loop is one kernel, not many."""

    def in_turn(terms: T) -> T:
        nothing = jax.tree.map(lambda x: jnp.zeros_like(x[0]), terms)
        return lax.scan(lambda total, term: (join(total, term),) * 2, nothing, terms)[1]

    return lax.platform_dependent(terms, cpu=in_turn, default=in_parallel)


def as_needed(in_rounds: Callable[[T], T], at_once: Callable[[T], T], start: T) -> T:
    """Work that usually finishes early: a CPU does it `in_rounds`, an accelerator `at_once`.

    A GPU would wait for the host after each round, and does all of it as fast.
    """
    return lax.platform_dependent(vary_like(start), cpu=in_rounds, default=at_once)


def shortcut(applies: Array, quick: Callable[[], T], general: Callable[[], T]) -> T:
    """Returns `general()`. On a CPU it runs `quick()` instead if the scalar `applies` is true.

    Both must then give the same result. A GPU would wait for the host to choose, so accelerators
    always run `general`.

    Examples:
        >>> x = jnp.array([3, 3])
        >>> int(shortcut((x == x[0]).all(), lambda: x[0], x.max))
        3
    """

    def chosen() -> T:
        return lax.cond(applies, lambda: vary_like(quick(), applies), general)

    return lax.platform_dependent(cpu=chosen, default=general)


def either(which: Array, if_true: Callable[[T], T], if_false: Callable[[T], T], carry: T) -> T:
    """`lax.cond` as two loops of 0 or 1 iterations. XLA copies an array that both arms write."""
    trips = which.astype(jnp.int32)
    carry = lax.fori_loop(trips, 1, lambda _, carry: if_false(carry), carry)
    return lax.fori_loop(0, trips, lambda _, carry: if_true(carry), carry)


def vary_like(tree: T, *others: Any) -> T:
    """Inside `shard_map`, marks `tree` as differing between devices wherever `others` do."""

    def axes(x: Any) -> frozenset[Any]:
        aval: Any = jax.typeof(x)
        return aval.vma if hasattr(aval, "vma") else aval.manual_axis_type.varying

    traced = [x for x in jax.tree.leaves((tree, others)) if isinstance(x, jax.core.Tracer)]
    wanted = frozenset().union(*map(axes, traced))

    def vary(x: Array) -> Array:
        missing = tuple(wanted - axes(x))
        if hasattr(lax, "pcast"):
            return lax.pcast(x, missing, to="varying")
        return vars(lax)["pvary"](x, missing)  # Its name before JAX 0.8.

    return jax.tree.map(vary, tree) if wanted else tree


@jax.custom_batching.custom_vmap
def most_under_vmap(trips: Array) -> Array:
    """One trip count for a whole `vmap`. With one for each element, a loop copies its carry."""
    return trips


@most_under_vmap.def_vmap
def _most_rule(size: int, batched: Any, trips: Array) -> tuple[Array, bool]:
    return most_under_vmap(trips.max(0)), False


# Large arrays
#
# A TPU gathers from and scatters to an array as it lies only by whole rows of a multiple of 128
# elements. For any other width it converts the array at every call, and for parts of rows it loops.
# So a row holds several slots, `pitch` elements apart, and a TPU moves whole rows and shifts them.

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


Reading = Literal["scattered", "runs", "fused", "bulk", "apart"]
"""The access pattern: random slots; `runs` of neighbours, which the hardware prefetches; `fused`
into one consumer that every later write depends on; all slots in `bulk`; or each leaf `apart`."""


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6), inline=True)
def gather(
    array: Array, slot: Array, pitch: int, start: int, stop: int, how: Reading, fuse: bool = False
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
