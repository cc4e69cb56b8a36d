"""Makes XLA compute a value once, or before another."""

import contextlib
import functools
from typing import Any, TypeVar

import jax
import jax.extend.core
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._xla.values import is_key

T = TypeVar("T")


def once(x: Array) -> Array:
    """Returns the integers `x` unchanged, but makes XLA compute them once for all their users.

    XLA repeats a chain of cheap operations, such as a whole cipher, inside every kernel that
    uses its result. It does not repeat a division, and this one, by 1, vanishes once compiled.
    (On CPU `optimization_barrier` is removed before kernels are formed, up to JAX 0.10.)
    """
    return lax.div(x, (x & 1) | 1)


def flat_first(x: Array) -> Array:
    """`[N, n]` bytes, which a CPU then computes in that shape before it slices them.

    Fused with a reshape from an array with a short last axis, the slices take five times as long.
    """
    return lax.platform_dependent(
        x, cpu=lambda x: lax.optimization_barrier(once(x)), default=lambda x: x
    )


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
