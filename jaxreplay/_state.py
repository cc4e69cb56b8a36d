"""The state of a buffer: its arrays, and a type that remembers their layout."""

import contextlib
import functools
import math
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxreplay._arrays import memory
from jaxreplay._step import PyTree
from jaxreplay._store import Layout, Store, pack, unpack
from jaxreplay._xla import ROW

HOW_TO_MIGRATE = (
    "Restore it with the version of jaxreplay and the Buffer that made it, write it with "
    "jaxreplay.save, and read that with jaxreplay.load."
)


class _Keyed(NamedTuple):
    arrays: dict[str, dict[str, Any]]


class State(_Keyed):
    """What a `Buffer` holds: an immutable pytree of fixed-shape arrays, whose layout is private.

    The name is public for type annotations. Every leaf has at least one axis, so that
    `shard_map` can lay the states of several devices side by side.

    Examples:
        >>> from jaxreplay import Buffer
        >>> buffer = Buffer(8)
        >>> buffer.add(buffer.init(0.0), 1.0)  # doctest: +ELLIPSIS
        State(1 of 8 steps, 1 env, ... bytes; item: float32[])
    """

    # Each layout gets a subclass. A named tuple with only arrays in it is the one kind of pytree
    # that Flax, Orbax and pickle all restore without being told about it. The dict in it has the
    # layout's key, so they refuse to restore the arrays of another layout.
    __slots__ = ()
    layout: ClassVar[Layout]
    words: ClassVar[int]  # The rows of `counters`, on one device.
    counter_shapes: ClassVar[Store]

    @property
    def example(self) -> PyTree:
        """One step as `ShapeDtypeStruct`s, fit for `Buffer.init`.

        Examples:
            >>> from jaxreplay import Buffer
            >>> Buffer(8).init({"x": jnp.zeros(3)}).example
            {'x': ShapeDtypeStruct(shape=(3,), dtype=float32)}
        """
        return self.layout.given.example

    @property
    def nbytes(self) -> int:
        """The bytes of all its arrays, over all devices.

        Examples:
            >>> from jaxreplay import Buffer
            >>> jax.eval_shape(Buffer(10**6).init, jnp.zeros(6)).nbytes // 10**6
            32
        """
        return memory.nbytes(self)

    @property
    def entries(self) -> dict[str, Any]:
        """The store's `counters` and `tables`, and those of the following that the buffer needs.

        `masses` is a `Masses`, and `normalize` an `ObsStatistics`. `queue` is the state of a
        sampler that consumes, and `sampler` that of any other. `writes` counts the calls of `write`
        on plain items, so that `save` knows if they can have changed. Where masses are a function
        of the step, `edited` says whether `write` or `update_priorities` was called. `signature`
        has only its shape; see `Layout.signature`. Inside an op on some envs, `envs` lists them,
        and `counters` and `queue` have only theirs.
        """
        if self.layout.key not in self.arrays:
            raise ValueError(f"This state was restored from another layout. {HOW_TO_MIGRATE}")
        return self.arrays[self.layout.key]

    @property
    def counters(self) -> jax.Array:
        return self.entries["counters"]

    @property
    def store(self) -> Store:
        store = _unpack(self.counters, type(self)).replace(tables=self.entries["tables"])
        return store.for_envs(self.entries["envs"]) if "envs" in self.entries else store

    def replace(self, store: Store | None = None, **entries: Any) -> "State":
        entries |= {} if store is None else _entries(store)
        return type(self)({self.layout.key: self.entries | entries})

    @property
    def bulk(self) -> list[Any]:
        """The arrays with at least one element per slot, which must never be copied."""
        rows = self.layout.ring.slots / ROW
        tree = self.entries["masses"].tree if "masses" in self.entries else ()
        return jax.tree.leaves(self.entries["tables"]) + [x for x in tree if x.shape[-2] >= rows]

    def __reduce__(self) -> tuple[Any, ...]:
        return from_arrays, (self.layout, self.arrays)

    def __repr__(self) -> str:
        layout = self.layout
        if not all(hasattr(x, "dtype") for x in jax.tree.leaves(self)):
            return f"State({layout.capacity:,} steps, with leaves that are not arrays)"
        size = "?"
        *batch, words, envs = self.counters.shape
        envs *= words // self.words
        # The counters may be traced, abstract, donated or in another process.
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            shape = (-1, self.words, layout.ring.num_envs)  # Sizes are the first words.
            size = f"{np.asarray(self.counters).reshape(shape)[:, 0].sum(dtype=np.int64):,}"
        leaves = [f"{name}: {leaf}" for name, leaf in layout.schema.leaves.items()]
        shown = ", ".join(leaves[:8]) + (f" and {len(leaves) - 8} more" if leaves[8:] else "")
        capacity = layout.ring.capacity * envs * math.prod(batch)
        shape_of_envs = " x ".join(map(str, (*batch, envs)))
        steps = f"{size} of {capacity:,} steps, {shape_of_envs} env{'s' * (shape_of_envs != '1')}"
        return f"State({steps}, {self.nbytes:,} bytes; {shown})"


@functools.cache
def _state_type(layout: Layout) -> type[State]:
    shapes = jax.eval_shape(lambda: Store.zeros(layout)).replace(tables={})
    words = len(jax.eval_shape(pack, shapes))
    members = {"layout": layout, "counter_shapes": shapes, "words": words}
    return type("State", (State,), {"__slots__": (), "__module__": __name__} | members)


def from_arrays(layout: Layout, arrays: dict[str, dict[str, Any]]) -> State:
    return _state_type(layout)(arrays)


def _entries(store: Store) -> dict[str, Any]:
    return {"counters": pack(store.for_envs(None).replace(tables={})), "tables": store.tables}


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _unpack(words: jax.Array, cls: type[State]) -> Store:
    return unpack(words, cls.counter_shapes)
