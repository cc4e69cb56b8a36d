"""The state of a buffer: its arrays, and a type that remembers their layout."""

import contextlib
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._core import memory
from jaxreplay._parts import Option, Part, Sampler
from jaxreplay._step import PyTree
from jaxreplay._store import Layout, Store, pack, unpack
from jaxreplay._xla import ROW


class Parts(NamedTuple):
    options: tuple[Option, ...]
    samplers: tuple[Sampler, ...]
    """The default view's sampler, and then the one that it hands drawing on to, if any."""

    @property
    def all(self) -> tuple[Part, ...]:
        return (*self.options, *self.samplers)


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
    _bare: ClassVar[Store]  # The shapes of what they hold.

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
        """The store's `counters` and `tables`, and each part's own state under its class's name.

        Plain items also count their `writes`: `save` must know if they can have changed.
        """
        if self.layout.key not in self.arrays:
            raise ValueError(f"This state was restored from another layout. {_MIGRATE}")
        return self.arrays[self.layout.key]

    @property
    def counters(self) -> jax.Array:
        return self.entries["counters"]

    @property
    def store(self) -> Store:
        return _unpack(self.counters, type(self)).replace(tables=self.entries["tables"])

    def own(self, part: Part) -> PyTree:
        return self.entries.get(type(part).__name__)

    def replace(self, store: Store | None = None, **entries: Any) -> "State":
        entries |= {} if store is None else _entries(store)
        return type(self)({self.layout.key: self.entries | entries})

    def with_own(self, part: Part, own: PyTree) -> "State":
        return self if own is None else self.replace(**{type(part).__name__: own})

    @property
    def bulk(self) -> list[Any]:
        """The arrays with at least one element per slot, which must never be copied."""
        rows = self.layout.ring.slots / ROW
        tables = jax.tree.leaves(self.entries["tables"])
        owned = jax.tree.leaves(self.entries | {"tables": None, "counters": None})
        words = [x for x in owned if x.dtype == jnp.uint32 and x.ndim > 1 and x.shape[-1] == ROW]
        return tables + [x for x in words if x.shape[-2] >= rows]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.layout, self.arrays)

    def __repr__(self) -> str:
        layout, counters = self.layout, self.counters
        if not all(hasattr(x, "dtype") for x in jax.tree.leaves(self)):
            return f"State({layout.ring.slots:,} steps, with leaves that are not arrays)"
        held, envs = "?", counters.size // self.words
        # They may be traced, abstract, donated or in another process.
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            shape = (-1, self.words, layout.ring.num_envs)  # Sizes are the first words.
            held = f"{np.asarray(counters).reshape(shape)[:, 0].sum(dtype=np.int64):,}"
        leaves = [f"{name}: {leaf}" for name, leaf in layout.schema.leaves.items()]
        shown = ", ".join(leaves[:8]) + (f" and {len(leaves) - 8} more" if leaves[8:] else "")
        steps = f"{held} of {layout.ring.capacity * envs:,} steps, {envs} env{'s' * (envs != 1)}"
        return f"State({steps}, {self.nbytes:,} bytes; {shown})"


@functools.cache
def state_type(layout: Layout) -> type[State]:
    bare = jax.eval_shape(lambda: Store.zeros(layout)).replace(tables={})
    facts = {"layout": layout, "_bare": bare, "words": len(jax.eval_shape(pack, bare))}
    return type("State", (State,), {"__slots__": (), "__module__": __name__} | facts)


def _entries(store: Store) -> dict[str, Any]:
    return {"counters": pack(store.replace(tables={})), "tables": store.tables}


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _unpack(words: jax.Array, kind: type[State]) -> Store:
    return unpack(words, kind._bare)


_MIGRATE = (
    "Restore it with the version of jaxreplay and the Buffer that made it, write it with "
    "jaxreplay.save, and read that with jaxreplay.load."
)


def _unpickle(layout: Layout, arrays: dict[str, dict[str, Any]]) -> State:
    return state_type(layout)(arrays)


def __getattr__(name: str) -> Any:
    if name == "_restore":  # The first name that a pickled state of that version asks for.
        raise ValueError(f"This state was pickled by jaxreplay 0.1. {_MIGRATE}")
    raise AttributeError(name)


def require_room(layout: Layout, parts: Parts, device: jax.Device | None = None) -> None:
    """Refuses a state that the device cannot hold, unless it is only being traced."""
    if not isinstance(probe := jax.device_put(0), jax.core.Tracer):
        device = device or min(probe.sharding.addressable_devices, key=lambda device: device.id)
        what, needed = f"A store of {layout.ring.slots:,} steps", empty.eval_shape(layout, parts)
        fix = "Lower capacity, store each observation once with Frames, or use narrower dtypes."
        memory.require(device, needed.nbytes, what, fix)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def empty(layout: Layout, parts: Parts) -> State:
    store = Store.zeros(layout)
    writes = {"writes": jnp.zeros(1, jnp.uint32)} if layout.schema.plain else {}
    state = state_type(layout)({layout.key: _entries(store) | writes})
    for part in parts.all:
        state = state.with_own(part, part._start(store))
    return state
